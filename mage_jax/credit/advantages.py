"""Advantages against baselines from the turn's own group (GiGPO, arXiv 2505.10978).

A group has one game, one seat and one opponent in each other seat, so no baseline mixes any of
them: that is MAGE's agent-specific normalisation. All of this is in float64.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from mage_jax.config.sections.learning import CreditSettings
from mage_jax.credit.returns import episode_signals, turn_returns
from mage_jax.credit.users_function import users_advantages
from mage_jax.rollout.records import Matchup, MetaEpisode

_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Credit:
    """One value for each turn of a meta-episode."""

    returns: np.ndarray
    advantages: np.ndarray


def assign_credit(played: Sequence[MetaEpisode], credit: CreditSettings) -> list[Credit]:
    """The return and the advantage A = A_episode + w · A_step of every turn.

    A_episode centres (episode signal − penalty) over the turns of the group. A_step centres the
    return over the group's turns with the same anchor; all its reflections share one.

    Args:
      played: A step's meta-episodes, with every group whole.
      credit: The objective, the discounts, w and the switches of the baselines.
    """
    turns = [(index, turn) for index, meta in enumerate(played) for turn in meta.turns]
    returns = np.array([g for meta in played for g in turn_returns(meta, credit)])
    signals = np.array([e for meta in played for e in episode_signals(meta, credit)])
    penalties = np.array([turn.penalty for _, turn in turns], np.float64)
    groups = _label(
        (played[index].matchup.group, turn.episode if credit.per_episode_baselines else None)
        for index, turn in turns
    )
    anchors = _label(
        (group, turn.anchor if turn.kind == "play" else None)
        for group, (_, turn) in zip(groups.tolist(), turns, strict=True)
    )

    if credit.one_score_per_episode:
        episodes = _label((index, turn.episode, turn.kind) for index, turn in turns)
        _, first = np.unique(episodes, return_index=True)
        scores = signals[first] - np.bincount(episodes, penalties)
        advantages = _centre(scores, groups[first], credit.by_std)[episodes]
    else:
        advantages = _centre(signals - penalties, groups, credit.by_std)
    advantages += credit.step_weight * _centre(returns, anchors, credit.by_std)
    if credit.scale_by_opponent:
        opponents = _label(_table(played[index].matchup) for index, _ in turns)
        advantages /= _spread(_centre(advantages, opponents, False), opponents) + _EPSILON
    if credit.function:
        advantages = users_advantages(credit.function, played, returns, advantages)

    cuts = np.cumsum([len(meta.turns) for meta in played])[:-1]
    return list(map(Credit, np.split(returns, cuts), np.split(advantages, cuts)))


def _table(matchup: Matchup) -> Hashable:
    """The game and who fills the other seats; with three seats or more, also where."""
    return matchup.game, matchup.opponents, matchup.seat if len(matchup.opponents) > 1 else None


def _label(keys: Iterable[Hashable]) -> np.ndarray:
    """Numbers the distinct keys from 0."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def _centre(values: np.ndarray, sets: np.ndarray, by_std: bool) -> np.ndarray:
    """Subtracts each set's mean. Shifting by a member first makes equal values give exactly 0."""
    _, first = np.unique(sets, return_index=True)
    shifted = values - values[first][sets]
    centred = shifted - (np.bincount(sets, shifted) / np.bincount(sets))[sets]
    return centred / (_spread(centred, sets) + _EPSILON) if by_std else centred


def _spread(centred: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """The sample standard deviation of each value's set."""
    return np.sqrt(np.bincount(sets, centred**2) / np.maximum(np.bincount(sets) - 1, 1))[sets]
