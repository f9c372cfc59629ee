"""Episode signals and returns across the episodes of a meta-episode (MAGE, arXiv 2603.03680)."""

import collections
from collections.abc import Sequence

from mage_jax.rollout.records import Turn
from mage_jax.settings import CreditSettings


def episode_signals(turns: Sequence[Turn], credit: CreditSettings) -> list[float]:
    """For each turn, E(n) of its episode, or 0 for a reflection.

    E(n) = R(n) − R(n − 1) under the `differential` objective and R(n) under `cumulative`, where
    R(n) sums the rewards of episode n and R(0) = 0.
    """
    totals: dict[int, float] = collections.defaultdict(float)
    for turn in turns:
        totals[turn.episode] += turn.reward
    differential = credit.objective == "differential"
    return [
        totals[turn.episode] - differential * totals[turn.episode - 1]
        if turn.kind == "play"
        else 0.0
        for turn in turns
    ]


def turn_returns(turns: Sequence[Turn], credit: CreditSettings) -> list[float]:
    """Walks backwards with G ← paid + γ·G at each play turn; a reflection takes G unchanged.

    γ is `episode_discount` at an episode's last turn and `step_discount` elsewhere. `cumulative`
    pays each turn its reward; `differential` pays E(n) at the episode's last turn.
    """
    returns, running, later_episode = [], 0.0, None
    for turn, signal in zip(turns[::-1], episode_signals(turns, credit)[::-1], strict=True):
        if turn.kind == "play":
            last = turn.episode != later_episode
            paid = turn.reward if credit.objective == "cumulative" else signal * last
            running = paid + (credit.episode_discount if last else credit.step_discount) * running
            later_episode = turn.episode
        returns.append(running)
    return returns[::-1]
