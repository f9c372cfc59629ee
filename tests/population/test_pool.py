import collections
import math

import pytest

from mage_jax import UserError
from mage_jax.population.pool import draw, parse_pool
from mage_jax.rollout.contestants import NOBODY


def shares(entries):
    return {opponent.name: weight for opponent, weight in parse_pool(entries).items()}


def test_weights_are_normalised_and_a_bare_name_weighs_one():
    assert shares(["mcts:100=6", " random ", "a=b = 1"]) == {
        "mcts:100": 0.75,
        "random": 0.125,
        "a=b": 0.125,
    }


def test_no_opponents_is_a_game_alone():
    assert parse_pool([]) == {NOBODY: 1.0}


@pytest.mark.parametrize("entry", ["a=0", "a=-1", "a=", "a=x", "a=nan", "a=inf"])
def test_a_weight_must_be_a_positive_number(entry):
    with pytest.raises(UserError, match=f"'{entry}' needs a positive weight"):
        parse_pool([entry])


def test_an_opponent_is_listed_once():
    with pytest.raises(UserError, match="'a' is listed twice"):
        parse_pool(["a", "b", "a=2"])


@pytest.mark.parametrize("count", [1, 2, 16, 37])
@pytest.mark.parametrize("entries", [["a", "b", "c"], ["a=8", "b=0.1", "c=2", "d=1"]])
def test_each_draw_is_as_even_as_can_be_and_the_long_run_mix_equals_the_weights(entries, count):
    pool, steps, totals = parse_pool(entries), 2000, collections.Counter()
    for seed in range(steps):
        drawn = collections.Counter(draw(pool, count, seed))
        assert drawn.total() == count
        assert all(abs(drawn[opponent] - count * share) < 1 for opponent, share in pool.items())
        totals += drawn
    # Rounding up or down has a standard deviation of at most a half.
    margin = 4 * 0.5 / math.sqrt(steps)
    for opponent, share in pool.items():
        assert totals[opponent] / steps == pytest.approx(count * share, abs=margin)
