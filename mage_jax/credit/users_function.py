"""Lets the function that `credit.function` names replace a step's advantages."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from mage_jax.errors import UserError, origin
from mage_jax.rollout.records import MetaEpisode
from mage_jax.user_code import import_function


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
