"""The values that pass between matchmaking, the game host, the sampler and the learner."""

import dataclasses
import functools
from typing import Literal

from mage_jax.games.protocol import Outcome

Tokens = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Contestant:
    """Who fills a seat: a scripted opponent, or a policy that the sampler knows by this name."""

    name: str
    scripted: bool


AGENT = Contestant("agent", scripted=False)
NOBODY = Contestant("none", scripted=True)  # The opponent in a game with one seat.


@dataclasses.dataclass(frozen=True)
class Recollection:
    """One finished episode as a seat saw it, and the note that it wrote afterwards, if any."""

    events: tuple[str, ...]
    note: str | None = None


Memory = tuple[Recollection, ...]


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
class Request:
    """Asks the sampler for up to `limit` tokens or, if there are `choices`, for one of those.

    Attributes:
      dictated: If set, the choice to make, so that the response tells how likely it is.
    """

    prompt: Tokens
    policy: str
    seed: int
    limit: int
    choices: tuple[Tokens, ...] = ()
    dictated: Tokens = ()


@dataclasses.dataclass(frozen=True)
class Response:
    """Sampled tokens, with the stop token if one came. A forced token has log-probability 0."""

    tokens: Tokens
    logprobs: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Turn:
    """One response of the agent.

    Attributes:
      episode: From 1. A reflection has the number of the episode that it precedes.
      dropped: How many entries of memory or events were left out of the prompt to fit it.
    """

    episode: int
    kind: Literal["play", "reflect"]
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


@functools.lru_cache(maxsize=4096)
def allowed_tokens(choices: tuple[Tokens, ...], written: Tokens) -> Tokens:
    """The tokens that may follow `written`; none once it spells a whole choice.

    Sampler and learner both call this, so they restrict a token in the same way.
    """
    size = len(written)
    return tuple(sorted({c[size] for c in choices if len(c) > size and c[:size] == written}))
