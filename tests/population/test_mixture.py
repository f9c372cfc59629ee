"""Several games in one run, and tables of more than two seats."""

import collections

import pytest

from mage_jax import UserError
from mage_jax.config.validation import freeze
from mage_jax.population.matchmaking import training_matchups
from mage_jax.session.settings import load_games
from tests.commands import SMALL, call

THREE = {"name": "kuhn3", "opponents": ("caller=3", "folder"), "weight": 2}
UNSEEN = {"name": "signals", "opponents": "red-green-blue", "weight": 0}


def games(**mixture):
    config = {"game": {"mixture": mixture}, "population": {"opponents": ("aggressive",)}}
    return load_games(freeze(config | {"rollout": {"groups": 12, "group_size": 2}}))


def test_each_game_gets_its_share_of_whole_groups_and_its_own_opponents():
    matchups = training_matchups(games(three=THREE, unseen=UNSEEN), lambda pool: pool, 1)
    assert [each.group for each in matchups] == sorted([*range(12)] * 2)
    tables = {(m.group, m.game, m.seat, m.opponents, m.task) for m in matchups}
    assert collections.Counter(game for _, game, *_ in tables) == {"": 4, "three": 8}
    met = {(m.game, each.name) for m in matchups for each in m.opponents}
    assert met == {("", "aggressive"), ("three", "caller"), ("three", "folder")}


def test_every_other_seat_is_drawn_on_its_own():
    loaded, steps = games(three=THREE), range(200)
    matchups = [m for s in steps for m in training_matchups(loaded, lambda p: p, s) if m.game]
    met = collections.Counter(each.opponents_name for each in matchups)
    shares = {"caller+caller": 9, "caller+folder": 3, "folder+caller": 3, "folder+folder": 1}
    for name, sixteenths in shares.items():  # About three standard errors.
        assert met[name] / len(matchups) == pytest.approx(sixteenths / 16, abs=0.035)
    assert {each.seat for each in matchups} == {0, 1, 2}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("kuhn", "at least a 'name'"),
        (THREE | {"wieght": 1}, "Did you mean 'weight'"),
        (THREE | {"weight": -1}, "at least 0"),
        (THREE | {"opponents": "aggressive"}, "Unknown opponent 'aggressive'"),
    ],
)
def test_a_mistake_names_its_game(entry, message):
    with pytest.raises(UserError, match=f"In game.mixture.mine: .*{message}"):
        games(mine=entry)


def test_each_game_is_evaluated_in_its_own_units_even_if_it_is_never_trained_on():
    entry = {"name": "signals", "opponents": "red-green-blue", "weight": 0, "reward_scale": 7}
    flags = [f"--config.game.mixture.unseen.{key}={value}" for key, value in entry.items()]
    flags += ["--policy=random", "--json", "--config.rollout.prompt_tokens=60"]
    both = call("eval", SMALL, *flags).json()
    alone = call("eval", SMALL, *flags, "--game=unseen").json()
    assert both["games"] == {"unseen": alone} and both["rows"][0]["opponent"] == "all"
    assert alone["rows"][0]["score"] == pytest.approx(1 / 3, abs=0.2)
