import logging
import random

import numpy as np
import pytest

from mage_jax import IllegalAction, Outcome, UserError, check_game
from mage_jax.games.adapters.gymnasium import as_text, describe_actions
from mage_jax.games.episodes import random_moves
from mage_jax.games.registry import load_game
from tests.games.two_player import played

gymnasium = pytest.importorskip("gymnasium")
GUESSING = "game:GuessTheNumber-v0-easy"


def gym(name, **options):
    return load_game("gymnasium", {"name": name, **options})


@pytest.fixture
def gem():
    """The first adapter to import GEM must undo what that does to logging."""
    before = list(logging.getLogger().handlers), logging.getLogger().level
    try:
        gym(GUESSING)
    except UserError as error:
        if "is an extra" not in str(error):
            raise
        pytest.skip(str(error))
    assert (logging.getLogger().handlers, logging.getLogger().level) == before
    return pytest.importorskip("gem")


@pytest.mark.parametrize("name", ["Blackjack-v1", "CartPole-v1", "Pendulum-v1"])
def test_conformance(name):
    check_game(gym(name, max_turns=2))


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CartPole-v1", "Taxi-v4"])
def test_the_score_is_the_sum_of_gymnasiums_own_rewards(name):
    game, env = gym(name), gymnasium.make(name)
    episode = game.start(5, False)
    env.reset(seed=5)
    steps = [env.step(int(move.action)) for move in random_moves(game, episode, random.Random(0))]
    assert [any(step[2:4]) for step in steps] == [False] * (len(steps) - 1) + [True]
    assert episode.outcome(0).score == sum(step[1] for step in steps)
    assert episode.view(0).events[-1] == f"You see {as_text(steps[-1][0])}."


def test_discrete_actions_are_listed_under_their_names():
    game = gym("FrozenLake-v1", actions="left,down,right,up", arguments={"is_slippery": False})
    assert played(game, 0).view(0).actions == ("left", "down", "right", "up")
    episode = played(game, 0, "down", "down", "right", "right", "down", "right")
    assert (episode.to_move(), episode.outcome(0)) == (None, Outcome(1, 1, True))


def test_a_mask_narrows_the_list():
    mask = gymnasium.make("Taxi-v4").reset(seed=1)[1]["action_mask"]
    assert played(gym("Taxi-v4"), 1).view(0).actions == tuple(map(str, np.flatnonzero(mask)))


def test_open_numbers_are_held_to_their_space():
    box = describe_actions(gymnasium.spaces, gymnasium.spaces.Box(-1, 1, (2,)), ())
    assert not box.listed and box.parse("[0.5, -1e0]").tolist() == [0.5, -1]
    for text in ("", "0.5", "2, 0", "1e999 0"):
        with pytest.raises(IllegalAction):
            box.parse(text)
    pairs = describe_actions(gymnasium.spaces, gymnasium.spaces.MultiDiscrete([2, 2]), ())
    assert list(pairs.listed) == ["[0, 0]", "[0, 1]", "[1, 0]", "[1, 1]"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "FrozenLake"}, "Did you mean 'FrozenLake-v1'"),
        ({"name": "no_such_package:Maze-v0"}, "No module named 'no_such_package'"),
        ({"name": "FrozenLake-v1", "actions": "left,right"}, "2 names for 4 actions"),
        ({"name": "FrozenLake-v1", "arguments": {"slippery": 0}}, "unexpected keyword argument"),
        ({"name": "Pendulum-v1", "actions": "-1,9"}, "'9', which is not in"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        load_game("gymnasium", options)


@pytest.mark.parametrize("name", ["game:GuessTheNumber-v0-hard", "game:Game2048-v0-easy"])
def test_a_gem_game_gives_its_own_rewards_beside_another_episode(gem, name):
    game = gym(name)
    episode, actions = game.start(5, False), []
    beside = random_moves(game, game.start(6, False), random.Random(1))
    for move in random_moves(game, episode, random.Random(0)):
        actions.append(move.action)
        next(beside, None)
    env = gem.make(name)
    env.reset(5)
    steps = [env.step(action) for action in actions]
    assert len(steps) > 1 and any(steps[-1][2:4])
    assert episode.outcome(0).score == sum(step[1] for step in steps)
    assert steps[-1][0].strip("\n") == episode.view(0).events[-1]


def test_a_gem_game_conforms_and_takes_an_action_without_its_box(gem):
    check_game(game := gym(GUESSING))
    bare, boxed = (played(game, 0, action).view(0) for action in ("3", r"\boxed{3}"))
    assert bare.events[-1] == boxed.events[-1] and "number" in bare.events[-1]


@pytest.mark.parametrize("name", ["game:Wordle-v0-easy", "game:Hangman-v0-easy", "math:GSM8K"])
def test_a_gem_game_that_downloads_is_refused(gem, name, monkeypatch):
    monkeypatch.delattr(gem, "make")  # Were the refusal to fail, nothing would be loaded.
    with pytest.raises(UserError, match=r"download.*allow_network"):
        gym(name)
