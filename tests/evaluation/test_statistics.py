import math
import random
import statistics

import pytest

from mage_jax.scores.summary import Sample, mean, standard_error

VALUES = [1.0, -2.0, 0.5, 4.0, 1.0]


def independent(values, weight=1.0):
    return [Sample(value, weight, task) for task, value in enumerate(values)]


def test_the_mean_is_weighted():
    assert mean([Sample(1.0, 3.0, 0), Sample(5.0, 1.0, None)]) == 2.0


def test_nothing_played_has_no_mean_and_one_task_has_no_error():
    assert mean([]) is None and standard_error([]) is None
    assert standard_error([Sample(1.0, 1.0, 7), Sample(2.0, 1.0, 7)]) is None


def test_enumerated_deals_have_no_error():
    assert standard_error([Sample(value, 1.0, None) for value in VALUES]) == 0


@pytest.mark.parametrize("weight", [1.0, 0.01])
def test_independent_tasks_give_the_textbook_error(weight):
    expected = statistics.stdev(VALUES) / math.sqrt(len(VALUES))
    assert standard_error(independent(VALUES, weight)) == pytest.approx(expected)


def test_playing_a_task_again_does_not_count_as_new_evidence():
    once = independent(VALUES)
    assert standard_error(once * 4) == pytest.approx(standard_error(once))


def test_luck_that_cancels_between_the_seats_is_no_error():
    assert standard_error(independent(VALUES) + independent([-value for value in VALUES])) == 0


def test_an_exact_part_shrinks_the_error_by_its_share():
    mixed = [*independent(VALUES, 0.05), Sample(100.0, 0.75, None)]
    assert standard_error(mixed) == pytest.approx(standard_error(independent(VALUES)) / 4)


def test_the_error_matches_the_spread_of_repeated_measurements():
    rng = random.Random(0)

    def measure():
        luck = [rng.gauss(0, 1) for _ in range(20)]
        return [
            Sample(level + luck[task] + rng.gauss(0, 1), weight, task)
            for level, weight in ((-5, 0.2), (5, 0.8))
            for task in range(20)
        ]

    repeats = [measure() for _ in range(1000)]
    true_error = math.sqrt((1 + 0.2**2 + 0.8**2) / 20)
    assert statistics.stdev(map(mean, repeats)) == pytest.approx(true_error, rel=0.07)
    assert statistics.fmean(map(standard_error, repeats)) == pytest.approx(true_error, rel=0.03)
