import collections
import itertools

import pytest

from mage_jax import seeds
from mage_jax.config.validation import freeze
from mage_jax.games.kuhn import PAPER_POOL
from mage_jax.population.matchmaking import training_matchups
from mage_jax.session.settings import load_games
from mage_jax.tokens.requests import given_response
from tests.rollout import scripts


def matchups(steps, game="kuhn", opponents=PAPER_POOL, seed=0, attempt=0, **rollout):
    rollout = {"groups": 20, "group_size": 4, "stratified": True} | rollout
    config = {"game": {"name": game}, "population": {"opponents": opponents}}
    games = load_games(freeze(config | {"rollout": rollout, "seed": seed}))
    return [each for step in steps for each in training_matchups(games, dict, step, attempt)]


def deals(steps, **changes):
    """The starts of each group, in order, by opponent and seat."""
    by_table = collections.defaultdict(list)
    for each in matchups(steps, group_size=1, **changes):
        by_table[each.opponents_name, each.seat].append(each.starts)
    return by_table


@pytest.mark.parametrize("last", [1, 2, 3])
def test_neighbouring_groups_of_an_opponent_and_seat_get_every_sequence_of_the_last_deals(last):
    tables = deals(range(6, 300))
    assert len(tables) == 6
    for starts in tables.values():
        laps = [each[-last:] for each in starts[: 4 * 6**last]]
        assert collections.Counter(laps) == dict.fromkeys(
            itertools.product(range(6), repeat=last), 4
        )


@pytest.mark.parametrize(
    ("groups", "opponents"), [(1, ("random",)), (7, ("random",)), (3, PAPER_POOL), (7, PAPER_POOL)]
)
def test_no_deal_is_favoured_when_groups_do_not_divide_among_seats_and_opponents(groups, opponents):
    for starts in deals(range(2000), groups=groups, opponents=opponents).values():
        for episode in zip(*starts, strict=True):
            shares = [episode.count(deal) / len(episode) for deal in range(6)]
            assert shares == pytest.approx([1 / 6] * 6, abs=0.04)


def test_the_order_is_decided_by_the_seed_and_the_attempt():
    assert deals([3]) == deals([3]) != deals([3], seed=1)
    assert deals([3]) != deals([3], attempt=1)


def test_without_redealing_every_episode_starts_alike():
    for starts in deals([2, 3], redeal=False).values():
        assert sorted(set(starts)) == [(deal,) * 3 for deal in range(6)]


def test_a_game_that_does_not_count_its_deals_keeps_its_starts():
    mines = {"game": "minesweeper", "opponents": ()}
    assert deals([1], **mines) == deals([1], **mines, stratified=False)


def test_a_group_shares_its_deals_and_splits_evenly_in_every_episode():
    def coin(request):
        options = scripts.options_of(request) or (scripts.say("a").tokens,)
        number = seeds.uniform(request.seed, 0)
        return given_response(options[int(len(options) * number)])

    asked = []
    pairings = matchups([1], opponents=("always_bet",))
    played = [scripts.play(each, scripts.recording(coin, asked)) for each in pairings]
    assert len({request.seed for request in asked}) == len(asked)
    assert len({(meta.matchup.group, meta.matchup.starts) for meta in played}) == 20
    openings = collections.defaultdict(list)
    for meta in played:
        for number, turns in meta.turns_by_episode().items():
            first = next(turn for turn in turns if turn.kind == "play")
            openings[meta.matchup.group, number].append(first.action)
    assert len({len(meta.turns) for meta in played}) > 2
    assert all(sorted(each) == ["bet", "bet", "pass", "pass"] for each in openings.values())
    assert len({each[0] for each in openings.values()}) == 2
