import dataclasses

import numpy as np

from benchmarks import exploring
from mage_jax.config.validation import freeze
from mage_jax.credit import assign_credit
from tests.credit.turns import meta_episode, step

NAMES = [f"{game}_{arm}" for game in exploring.GAMES for arm in exploring.ARMS]


def test_the_arms_of_a_game_differ_only_in_their_credit_or_groups():
    arms = [freeze(exploring.arm_config(name, seed=3, steps=9)) for name in NAMES]
    assert len(set(map(repr, arms))) == len(arms)
    rest = {repr(dataclasses.replace(arm, credit=None, population=None)) for arm in arms}
    assert len(rest) == len(exploring.GAMES)


def test_pooled_advantages_are_those_of_one_group_of_all_tasks():
    pulls = np.random.default_rng(0).integers(2, size=(6, 5)).tolist()

    def advantages(name, groups):
        played = [
            meta_episode(*(step(n, paid) for n, paid in enumerate(row, 1)), group=index % groups)
            for index, row in enumerate(pulls)
        ]
        credit = freeze(exploring.arm_config(name, seed=0, steps=1)).credit
        return np.array([each.advantages for each in assign_credit(played, credit)])

    np.testing.assert_allclose(
        advantages("bandit_pooled", groups=3), advantages("bandit_mage", groups=1), atol=1e-12
    )
    assert not np.allclose(advantages("bandit_mage", groups=3), advantages("bandit_mage", groups=1))


def test_the_table_pairs_each_games_differences_by_seed():
    scores = {name: np.array([[1.0], [2.0], [3.0]]) + index for index, name in enumerate(NAMES)}
    assert exploring.table(scores).splitlines()[2:4] == [
        "| MAGE | 2.0 ± 2.5 |  | 6.0 ± 2.5 |  |",
        "| LaMer's objective | 3.0 ± 2.5 | +1.0 ± 0.0 | 7.0 ± 2.5 | +1.0 ± 0.0 |",
    ]
