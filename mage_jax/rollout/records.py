"""The values that pass between matchmaking, the game workers, credit and the learner."""

import collections
import dataclasses
from typing import Literal

from mage_jax.games.protocol import Outcome
from mage_jax.rollout.contestants import AGENT, Contestant, Lineup, lineup_name
from mage_jax.tokens.chat import Codec
from mage_jax.tokens.requests import Request, Response


@dataclasses.dataclass(frozen=True)
class Recollection:
    """One finished episode as a seat saw it, and the note that it wrote afterwards, if any."""

    events: tuple[str, ...]
    note: str | None = None


Memory = tuple[Recollection, ...]
MOST_EPISODES_SHOWN = 12  # In a table or a chart's legend.
TurnKind = Literal["play", "reflect"]


@dataclasses.dataclass(frozen=True)
class Matchup:
    """All that decides a meta-episode, apart from the weights.

    Attributes:
      opponents: Who fills the other seats, going round from the one after the agent's `seat`.
      starts: The game's seed for each episode.
      group_seed: For a scripted opponent's draws, which the members of a group share.
      member_seed: For everything that is sampled.
      memory: Episodes that the agent remembers before it starts, as in the memory control.
      replayed: For each of the first episodes, actions that are played in the agent's place. They
        give opponents their memory, and are no part of the result.
      task: The seed of what lasts the whole meta-episode.
      game: The game's label in `game.mixture`, or empty for the run's main game.
      shift: In a stratified group, the agent draws with the group's uniform numbers plus this.
    """

    group: int
    opponents: Lineup
    seat: int
    starts: tuple[int, ...]
    group_seed: int
    member_seed: int
    held_out: bool = False
    agent: Contestant = AGENT
    memory: Memory = ()
    replayed: tuple[tuple[str | None, ...], ...] = ()
    task: int = 0
    game: str = ""
    shift: float | None = None

    @property
    def opponents_name(self) -> str:
        return lineup_name(self.opponents)


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """Asks `model`, behind an endpoint, to answer one message."""

    model: str
    system: str
    message: str
    seed: int


@dataclasses.dataclass(frozen=True)
class ChatResponse:
    """The answer to a `ChatRequest`."""

    text: str
    cut_off: bool = False


@dataclasses.dataclass(frozen=True)
class Turn:
    """One response of the agent.

    Attributes:
      episode: From 1. A reflection has the number of the episode that it precedes.
      dropped: How many entries of memory or events were left out of the prompt to fit it.
      action: What was sent to the game, or None if the response held nothing.
      chat: The prompt and response of an endpoint, whose `request` and `response` hold no tokens.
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
    action: str | None = None
    chat: tuple[str, str] | None = None

    def changed(self, **fields: object) -> "Turn":
        """`dataclasses.replace`, in a tenth of its time."""
        turn = object.__new__(Turn)
        vars(turn).update(vars(self), **fields)
        return turn

    def texts(self, codec: Codec) -> tuple[str, str]:
        """The prompt and the response."""
        return self.chat or (codec.decode(self.request.prompt), codec.decode(self.response.tokens))


@dataclasses.dataclass(frozen=True)
class MetaEpisode:
    """A matchup played out: the agent's turns, and its outcome in each episode played."""

    matchup: Matchup
    turns: tuple[Turn, ...]
    outcomes: tuple[Outcome, ...]
    memory: Memory

    def turns_by_episode(self) -> dict[int, list[Turn]]:
        """The turns of each episode, by its number. One without any has an empty list."""
        turns = collections.defaultdict(list)
        for turn in self.turns:
            turns[turn.episode].append(turn)
        return turns


def reported_episodes(episodes: int, most: int = 100) -> list[int]:
    """The episodes that get figures of their own: all, or if there are over `most`, a few."""
    if episodes <= most:
        return list(range(1, episodes + 1))
    return sorted({1, 2, episodes // 4, episodes // 2, 3 * episodes // 4, episodes})
