"""The worked example of docs/your-own-game.md."""

import random
from pathlib import Path

import pytest

from mage_jax.games.checks import check_game
from mage_jax.games.registry import load_game, load_opponent
from tests.games.two_player import played

FILE = Path(__file__).parents[2] / "examples" / "penalties.py"
GAME = load_game(f"{FILE}:Penalties", {})
SIDES = ["left", "middle", "right"]


def test_it_conforms():
    assert check_game(GAME, [*SIDES, "random", f"{FILE}:Statue"]) is None


def test_the_keeper_does_not_see_the_kick_until_it_is_over():
    assert len({played(GAME, 0, side).view(1) for side in SIDES}) == 1
    events = played(GAME, 0, "left", "left").view(1).events
    assert events == ("You are the keeper.", "You go left.", "They go left.", "Saved!")


def test_memory_pays():
    """A striker avoids, and a keeper picks, the side that the opponent took last time."""
    rng, totals, count = random.Random(0), [0.0, 0.0], 6000
    for number in range(count):
        seat, opponent, seen = number % 2, load_opponent(GAME, SIDES[number % 3]), "left"
        for index in range(2):
            episode = played(GAME, number)
            pick = seen if seat == 1 else SIDES[SIDES.index(seen) - 1]
            while (mover := episode.to_move()) is not None:
                episode.play(pick if mover == seat else opponent.act(episode, rng))
            totals[index] += episode.outcome(seat).score / count
            seen = episode.view(seat).events[2].removeprefix("They go ").rstrip(".")
    # It repeats its side with probability 0.66, and takes each other one with 0.17.
    with_memory = ((2 * 0.66 - 1) + (1 - 2 * 0.17)) / 2
    assert totals == pytest.approx([0, with_memory], abs=4 / count**0.5)
