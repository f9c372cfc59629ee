"""Returns and advantages: what each turn of a step is credited with.

The returns cross the episodes of a meta-episode (MAGE, arXiv 2603.03680), and the baselines come
from the turn's own group (GiGPO, arXiv 2505.10978). A group has one game, one seat and one opponent
in each other seat, so no baseline mixes any of them: that is MAGE's agent-specific normalisation.
All of this is in float64.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from mage_jax.config.settings import CreditSettings
from mage_jax.errors import UserError, origin
from mage_jax.rollout.records import Matchup, MetaEpisode
from mage_jax.user_code import import_function

_EPSILON = 1e-6
# Plays these groups afresh, as attempt number so and so, in (group, member) order.
Replay = Callable[[Collection[int], int], Sequence[MetaEpisode]]


def episode_signals(meta: MetaEpisode, credit: CreditSettings) -> list[float]:
    """For each turn, E(n) of its episode, or 0 for a reflection."""
    signals = _by_episode(meta, credit)
    return [signals[turn.episode] if turn.kind == "play" else 0.0 for turn in meta.turns]


def turn_returns(meta: MetaEpisode, credit: CreditSettings) -> list[float]:
    """The return G of each turn of `meta`, under the objective and discounts in `credit`.

    It walks backwards with G ← paid + γ·G at each play turn; a reflection takes G unchanged.
    γ is `episode_discount` at an episode's last turn and `step_discount` elsewhere. `cumulative`
    pays each turn its reward; `differential` pays E(n) at the episode's last turn. An episode that
    ends before the agent moves counts as if it had one turn.
    """
    returns, running = [], 0.0
    turns_of = meta.turns_by_episode()
    for episode, signal in reversed(_by_episode(meta, credit).items()):
        turns = turns_of[episode]
        moved = any(turn.kind == "play" for turn in turns)
        paid_by_turn = credit.objective == "cumulative" and moved
        running = (0.0 if paid_by_turn else signal) + credit.episode_discount * running
        discount = 1.0  # The episode's last turn has had its discount in the line above.
        for turn in reversed(turns):
            if turn.kind == "play":
                running = (turn.reward if paid_by_turn else 0.0) + discount * running
                discount = credit.step_discount
            returns.append(running)
    return returns[::-1]


def _by_episode(meta: MetaEpisode, credit: CreditSettings) -> dict[int, float]:
    """E(n) = R(n) − R(n − 1) under the `differential` objective and R(n) under `cumulative`, where
    R(n) is the reward of episode n and R(0) = 0."""
    rewards = [outcome.reward for outcome in meta.outcomes]
    if credit.objective == "differential":
        rewards = [now - before for before, now in itertools.pairwise([0.0, *rewards])]
    return dict(enumerate(rewards, start=1))


@dataclasses.dataclass(frozen=True)
class Credit:
    """One return and one advantage for each turn of a meta-episode.

    Attributes:
      has_signal: Whether its group has anything to teach.
    """

    returns: np.ndarray
    advantages: np.ndarray
    has_signal: bool = True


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
    teaching = {played[turns[at][0]].matchup.group for at in np.flatnonzero(advantages)}
    if not credit.function:
        teaching &= _groups_that_differ(played)
    signal = [meta.matchup.group in teaching for meta in played]
    return list(map(Credit, np.split(returns, cuts), np.split(advantages, cuts), signal))


def _groups_that_differ(played: Sequence[MetaEpisode]) -> set[int]:
    """Those whose members are not all paid and charged alike.

    In the others, a baseline that pools the episodes still gives advantages, but they only tell
    one episode from the next, and no play from any other.
    """
    results = collections.defaultdict(set)
    for meta in played:
        rewards = tuple(outcome.reward for outcome in meta.outcomes)
        results[meta.matchup.group].add((rewards, math.fsum(turn.penalty for turn in meta.turns)))
    return {group for group, distinct in results.items() if len(distinct) > 1}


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


@dataclasses.dataclass(frozen=True)
class Turns:
    """All the agent's turns in a step, in the order of play within each meta-episode.

    Each field is an array with one entry for each turn.

    Attributes:
      group, meta_episode: Their numbers within the step.
      episode: From 1. A reflection has the number of the episode that it precedes.
      episode_reward: The whole reward of that episode.
      returns, advantage: What the built-in method gives, under the rest of `credit.*`.
    """

    group: np.ndarray
    meta_episode: np.ndarray
    episode: np.ndarray
    is_reflection: np.ndarray
    anchor: np.ndarray
    reward: np.ndarray
    penalty: np.ndarray
    episode_reward: np.ndarray
    returns: np.ndarray
    advantage: np.ndarray


class AdvantageFunction(Protocol):
    """Advantages of your own, which `credit.function` names by its import path."""

    def __call__(self, turns: Turns, /) -> ArrayLike:
        """One finite number for each turn."""


def users_advantages(
    path: str, played: Sequence[MetaEpisode], returns: np.ndarray, advantages: np.ndarray
) -> np.ndarray:
    """What the function at `path` makes of the built-in `returns` and `advantages` of `played`."""
    function: AdvantageFunction = import_function(path, "credit.function")
    pairs = [(index, turn) for index, meta in enumerate(played) for turn in meta.turns]
    turns = Turns(
        group=np.array([played[index].matchup.group for index, _ in pairs]),
        meta_episode=np.array([index for index, _ in pairs]),
        episode=np.array([turn.episode for _, turn in pairs]),
        is_reflection=np.array([turn.kind == "reflect" for _, turn in pairs]),
        anchor=np.array([turn.anchor for _, turn in pairs], object),
        reward=np.array([turn.reward for _, turn in pairs]),
        penalty=np.array([turn.penalty for _, turn in pairs]),
        episode_reward=np.array([played[i].outcomes[turn.episode - 1].reward for i, turn in pairs]),
        returns=returns.copy(),
        advantage=advantages,
    )
    name = f"credit.function '{path}'"
    try:
        result = np.asarray(function(turns), np.float64)
    except Exception as error:
        raise UserError(f"{name} failed. {origin(error)}") from error
    if result.shape != advantages.shape:
        raise UserError(
            f"{name} must return an advantage a turn, {advantages.shape}, not {result.shape}."
        )
    if not np.isfinite(result).all():
        raise UserError(f"{name} returned an advantage that is not finite.")
    return result


def credit_with_redraws(
    played: Sequence[MetaEpisode], replay: Replay, settings: CreditSettings
) -> tuple[list[MetaEpisode], list[Credit], int]:
    """The meta-episodes to learn from, their credit, and how many groups were played again.

    A group without a signal is replaced, up to `settings.redraws` times.
    """
    kept, credits, redrawn = list(played), assign_credit(played, settings), 0
    for attempt in range(1, settings.redraws + 1):
        pairs = zip(kept, credits, strict=True)
        teaching = {meta.matchup.group for meta, credit in pairs if credit.has_signal}
        if not (silent := {meta.matchup.group for meta in kept} - teaching):
            break
        fresh = iter(replay(silent, attempt))
        kept = [next(fresh) if meta.matchup.group in silent else meta for meta in kept]
        credits, redrawn = assign_credit(kept, settings), redrawn + len(silent)
    return kept, credits, redrawn
