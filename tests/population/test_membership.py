import collections
import json

import numpy as np
import pytest

from mage_jax import Outcome
from mage_jax.config.settings import PopulationSettings
from mage_jax.league import rate
from mage_jax.population.pool import Member, Population, fixed_part, parse_pool
from mage_jax.rollout.contestants import MIRROR, Script, Snapshot
from mage_jax.rollout.records import Matchup, MetaEpisode


def played(step, *scores):
    matchup = Matchup(0, (Snapshot(step),), 0, (), 0, 0)
    return MetaEpisode(matchup, (), tuple(Outcome(score=score) for score in scores))


def test_a_full_population_keeps_its_ends_and_spans_the_run():
    population, settings = Population(), PopulationSettings(capacity=5, active_snapshots=2)
    for step in range(0, 1001, 10):
        population = population.admit(step, settings, seed=0)
        shares = [member.share for member in population.members if member.share]
        assert len(population.steps) <= 5 and len(shares) <= 2 and sum(shares) == 1
    assert (population.steps[0], population.steps[-1]) == (0, 1000)
    assert np.diff(population.steps).max() <= 500


@pytest.mark.parametrize(
    ("matchmaking", "expected"),
    [("uniform", [1 / 3, 1 / 3, 1 / 3]), ("prioritised", [2 / 11, 3 / 11, 6 / 11])],
)
def test_matchmaking_gives_each_snapshot_its_share_in_the_long_run(matchmaking, expected):
    easy_and_hard = Population((Member(0, score=1.0), Member(1, score=-1.0)))
    settings = PopulationSettings(active_snapshots=2, matchmaking=matchmaking)
    totals = collections.Counter()
    for seed in range(2000):
        totals.update({m.step: m.share for m in easy_and_hard.admit(2, settings, seed).members})
    assert [totals[step] / 2000 for step in range(3)] == pytest.approx(expected, abs=0.02)


def test_snapshots_share_their_weight_beside_the_scripts():
    pool = parse_pool(["random=2", "snapshots=1", "mirror=1"])
    population = Population((Member(0, 0.75), Member(5, 0.0), Member(9, 0.25)))
    random = Script("random")
    expected = {random: 0.5, MIRROR: 0.25, Snapshot(0): 0.1875, Snapshot(9): 0.0625}
    assert population.fill(pool) == expected
    assert fixed_part(pool) == {random: 1.0}


def test_running_scores_follow_the_games_and_survive_json():
    population = Population((Member(0, 0.5), Member(5, 0.5))).record(
        [played(0, 1, 2), played(0, 3)]
    )
    assert [member.score for member in population.members] == [2, None]
    population = population.record([played(0, -2)])
    assert population.members[0].score == 1
    assert Population.from_json(json.loads(json.dumps(population.to_json()))) == population


def test_ratings_recover_strengths_and_their_spread_over_tasks():
    strengths = np.array([[1.0, 0.0, -1.0], [3.0, 0.0, -3.0]])
    ratings, margins = rate(strengths[:, :, None] - strengths[:, None, :])
    assert ratings.tolist() == [2, 0, -2]
    assert margins == pytest.approx([1.96, 0, 1.96])
