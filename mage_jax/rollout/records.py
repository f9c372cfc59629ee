"""The values that pass between matchmaking, the game workers, credit and the learner."""

import dataclasses
from typing import Literal

from mage_jax.games.protocol import Outcome
from mage_jax.rollout.contestants import AGENT, Contestant
from mage_jax.tokens.requests import Request, Response


@dataclasses.dataclass(frozen=True)
class Recollection:
    """One finished episode as a seat saw it, and the note that it wrote afterwards, if any."""

    events: tuple[str, ...]
    note: str | None = None


Memory = tuple[Recollection, ...]
TurnKind = Literal["play", "reflect"]


@dataclasses.dataclass(frozen=True)
class Matchup:
    """All that decides a meta-episode, apart from the weights.

    Attributes:
      starts: The game's seed for each episode.
      group_seed: For a scripted opponent's draws, which the members of a group share.
      member_seed: For everything that is sampled.
      memory: Episodes that the agent remembers before it starts, as in the memory control.
    """

    group: int
    opponent: Contestant
    seat: int
    starts: tuple[int, ...]
    group_seed: int
    member_seed: int
    held_out: bool = False
    agent: Contestant = AGENT
    memory: Memory = ()


@dataclasses.dataclass(frozen=True)
class Turn:
    """One response of the agent.

    Attributes:
      episode: From 1. A reflection has the number of the episode that it precedes.
      dropped: How many entries of memory or events were left out of the prompt to fit it.
    """

    episode: int
    kind: TurnKind
    anchor: str
    request: Request
    response: Response
    reward: float = 0.0
    penalty: float = 0.0
    invalid: bool = False
    cut_off: bool = False
    dropped: int = 0


@dataclasses.dataclass(frozen=True)
class MetaEpisode:
    """A matchup played out: the agent's turns, and its outcome in each episode played."""

    matchup: Matchup
    turns: tuple[Turn, ...]
    outcomes: tuple[Outcome, ...]
    memory: Memory
