import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_jax.config.settings import CreditSettings
from mage_jax.credit import episode_signals, turn_returns
from tests.credit.turns import meta_episode, reflection, step

seeded = settings(derandomize=True, deadline=None, database=None)
episodes = st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=4), min_size=1, max_size=4)


def played(rewards, reflects=True):
    turns = []
    for number, episode in enumerate(rewards, start=1):
        turns += [reflection(number)] * (reflects and number > 1)
        turns += [step(number, reward) for reward in episode]
    return meta_episode(*turns)


@pytest.mark.parametrize(
    ("objective", "signals", "returns"),
    [
        ("differential", [3, 3, 0, 4, 4], [1.75, 3.5, 2, 2, 4]),
        ("cumulative", [3, 3, 0, 7, 7], [2.375, 2.75, 3, 3, 8]),
    ],
)
def test_two_episodes_by_hand(objective, signals, returns):
    credit = CreditSettings(objective=objective, step_discount=0.5, episode_discount=0.25)
    meta = played([[1, 2], [-1, 8]])
    assert episode_signals(meta, credit) == signals
    assert turn_returns(meta, credit) == returns


@pytest.mark.parametrize("objective", ["differential", "cumulative"])
@pytest.mark.parametrize("rule", [episode_signals, turn_returns])
def test_an_episode_that_ends_before_the_agent_moves_still_counts(objective, rule):
    credit, moved = CreditSettings(objective=objective), played([[1], [10], [4]])
    unmoved = dataclasses.replace(moved, turns=moved.turns[:2] + moved.turns[3:])
    expected = rule(moved, credit)
    assert rule(unmoved, credit) == expected[:2] + expected[3:]


@seeded
@given(episodes)
def test_undiscounted_differences_add_up_to_the_last_episode(rewards):
    credit = CreditSettings(step_discount=1, episode_discount=1)
    assert turn_returns(played(rewards), credit)[0] == sum(rewards[-1])


@seeded
@given(episodes)
def test_without_an_episode_discount_each_episode_stands_alone(rewards):
    credit = CreditSettings(objective="cumulative", step_discount=1, episode_discount=0)
    expected = [sum(episode[at:]) for episode in rewards for at in range(len(episode))]
    assert turn_returns(played(rewards, reflects=False), credit) == expected


@seeded
@given(episodes, st.sampled_from(["differential", "cumulative"]))
def test_a_reflection_takes_the_next_return_and_changes_no_other(rewards, objective):
    credit, meta = CreditSettings(objective=objective), played(rewards)
    turns, returns = meta.turns, turn_returns(meta, credit)
    plays = [value for value, turn in zip(returns, turns, strict=True) if turn.kind == "play"]
    assert plays == turn_returns(played(rewards, reflects=False), credit)
    for at, turn in enumerate(turns):
        assert turn.kind == "play" or returns[at] == returns[at + 1]
