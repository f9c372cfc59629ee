import json
from pathlib import Path

import numpy as np
import pytest

from mage_jax.config.settings import CreditSettings
from mage_jax.credit import assign_credit
from tests.credit.turns import meta_episode, reflection, step

# Random inputs, with the answers that the code of the MAGE and LaMer authors gives.
CASES = Path(__file__).with_name("credit_cases.jsonl").read_text().splitlines()


def advantages(played, **settings):
    credits = assign_credit(played, CreditSettings(**settings))
    return np.concatenate([credit.advantages for credit in credits]).tolist()


@pytest.mark.parametrize("case", [json.loads(line) for line in CASES])
def test_credit_matches_the_authors_code(case):
    inputs = ("episode", "kind", "anchor", "reward", "penalty")
    played = [
        meta_episode(*(step(**{k: t[k] for k in inputs}) for t in m["turns"]), group=m["group"])
        for m in case["meta_episodes"]
    ]
    credits = assign_credit(played, CreditSettings(**case["settings"]))
    for credit, meta in zip(credits, case["meta_episodes"], strict=True):
        for ours, name in [(credit.returns, "return"), (credit.advantages, "advantage")]:
            np.testing.assert_allclose(ours, [t[name] for t in meta["turns"]], rtol=0, atol=1e-6)


@pytest.mark.parametrize("members", [1, 7])
@pytest.mark.parametrize("switch", ["by_std", "scale_by_opponent", "one_score_per_episode"])
@pytest.mark.parametrize("reward", [0.35, 0.1])
def test_equal_rewards_give_exactly_zero(members, switch, reward):
    played = [meta_episode(step(1, reward))] * members
    assert advantages(played, **{"by_std": True, switch: True}) == [0.0] * members


def test_each_group_has_its_own_baseline_in_any_order():
    rows = [(101, 5, "b"), (0, 2, "a"), (1, 2, "a"), (100, 5, "b")]
    played = [meta_episode(step(1, pay), group=group, opponent=name) for pay, group, name in rows]
    assert advantages(played) == [1, -1, 1, -1]


def test_a_mixed_group_pools_its_opponents():
    played = [meta_episode(step(1, 0), opponent="a"), meta_episode(step(1, 100), opponent="b")]
    assert advantages(played) == [-100, 100]


def test_the_step_advantage_compares_turns_with_one_anchor():
    played = [meta_episode(step(1, pay, anchor=at)) for pay, at in [(0, "x"), (2, "x"), (7, "y")]]
    assert advantages(played, step_weight=0) == [-3, -1, 4]
    assert advantages(played, step_weight=0.5) == [-3.5, -0.5, 4]


def test_all_reflections_of_a_group_share_an_anchor_that_no_game_can_name():
    played = [
        meta_episode(reflection(2, anchor=name), step(2, pay, anchor=name))
        for name, pay in [("reflect", 0), ("other", 4)]
    ]
    assert advantages(played) == [-1 - 2, -1, -1 + 2, 3]


def test_a_penalty_lowers_the_episode_advantage_alone():
    assert advantages([meta_episode(step(1, penalty=1)), meta_episode(step(1))]) == [-0.5, 0.5]


def test_scaling_uses_the_sample_standard_deviation():
    played = [meta_episode(step(1, reward)) for reward in (0, 10, 20)]
    assert advantages(played, by_std=True) == pytest.approx([-2, 0, 2])


def test_baselines_can_be_kept_apart_by_episode():
    played = [meta_episode(step(1, 0), step(2, 10)), meta_episode(step(1, 2), step(2, 12))]
    alone = {"objective": "cumulative", "episode_discount": 0}
    assert advantages(played, **alone) == [-12, 8, -8, 12]
    assert advantages(played, **alone, per_episode_baselines=True) == [-2, -2, 2, 2]


def test_grpo_counts_an_episode_once_however_long_it_is():
    long = meta_episode(step(1, penalty=1), step(1), step(1, 5))
    played = [long, meta_episode(step(1, 0))]
    assert advantages(played, step_weight=0) == [0.5, 1.5, 1.5, -3.5]
    assert advantages(played, step_weight=0, one_score_per_episode=True) == [2, 2, 2, -2]


def test_scaling_by_opponent_evens_out_the_stakes():
    played = [
        meta_episode(step(1, stake * reward), group=stake, opponent=str(stake))
        for stake in (1, 100)
        for reward in (0, 1, 2)
    ]
    assert advantages(played) == [-2, 0, 2, -200, 0, 200]
    assert advantages(played, scale_by_opponent=True) == pytest.approx([-1, 0, 1] * 2)
