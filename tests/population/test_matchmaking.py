import collections
import itertools

import pytest

from mage_jax.config.validation import freeze
from mage_jax.population.matchmaking import game_matchups
from mage_jax.population.pool import parse_pool

WHOLE_POOL = parse_pool(["a", "b", "c"])


def groups(step=1, seats=2, seed=0, mixed=False, **rollout):
    settings = freeze({"seed": seed, "rollout": rollout, "population": {"mixed_groups": mixed}})
    matchups = game_matchups(settings, WHOLE_POOL, seats, step)
    return [list(members) for _, members in itertools.groupby(matchups, lambda each: each.group)]


def test_a_group_shares_all_but_its_sampling_seeds():
    step = groups(groups=5, group_size=3)
    assert [[matchup.group for matchup in group] for group in step] == [[n] * 3 for n in range(5)]
    for group in step:
        assert len({(m.opponents, m.seat, m.starts, m.group_seed) for m in group}) == 1
        assert not any(matchup.held_out for matchup in group)


def test_no_seed_recurs_across_members_groups_steps_or_runs():
    every = [g for seed in (0, 1) for step in (1, 2) for g in groups(step, seed=seed)]
    seeds = [matchup.member_seed for group in every for matchup in group]
    seeds += [seed for group in every for seed in (*group[0].starts, group[0].group_seed)]
    assert len(set(seeds)) == len(seeds)


def test_a_step_is_decided_by_the_seed_and_its_number():
    assert groups(7) == groups(7) != groups(8)


@pytest.mark.parametrize(("redeal", "distinct"), [(True, 4), (False, 1)])
def test_episodes_are_dealt_afresh_or_replayed(redeal, distinct):
    step = groups(redeal=redeal, episodes=4)
    assert {(len(g[0].starts), len(set(g[0].starts))) for g in step} == {(4, distinct)}
    assert len({group[0].starts for group in step}) == len(step)


def test_seats_alternate_between_groups_and_a_task_has_one():
    assert [group[0].seat for group in groups(groups=4)] in ([0, 1, 0, 1], [1, 0, 1, 0])
    assert {group[0].seat for group in groups(seats=1)} == {0}


@pytest.mark.parametrize("count", [1, 3, 16])
def test_in_the_long_run_every_opponent_is_met_equally_in_each_seat(count):
    steps = 600
    met = collections.Counter(
        (matchup.opponents, matchup.seat)
        for step in range(steps)
        for (matchup,) in groups(step, groups=count, group_size=1, episodes=1)
    )
    assert len(met) == 6
    for times in met.values():  # Four standard deviations of the rounding.
        assert times == pytest.approx(steps * count / 6, abs=4 * 0.5 * steps**0.5)


def test_a_mixed_group_holds_the_whole_pool_on_the_same_deals():
    for group in groups(mixed=True, group_size=6):
        assert collections.Counter(matchup.opponents[0] for matchup in group) == dict.fromkeys(
            WHOLE_POOL, 2
        )
        assert len({(matchup.seat, matchup.starts) for matchup in group}) == 1
