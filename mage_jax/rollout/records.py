"""The values that pass between matchmaking, the game workers, credit and the learner."""

import collections
import dataclasses
from typing import Literal, NamedTuple

from mage_jax import seeds
from mage_jax.config.mixture import MAIN
from mage_jax.games.protocol import Outcome
from mage_jax.messages import Conversation
from mage_jax.rollout.contestants import AGENT, Contestant, Lineup, lineup_name
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Response, Tokens

MOST_EPISODES_SHOWN = 12  # In a table or a chart's legend.
TurnKind = Literal["play", "reflect"]


class Recollection(NamedTuple):
    """One finished episode as a seat saw it, and the note that it wrote afterwards, if any."""

    events: tuple[str, ...]
    note: str | None = None


MemoryState = tuple[Recollection, ...]


@dataclasses.dataclass(frozen=True)
class Draws:
    """Gives each turn of one seat the seed of its reply."""

    seed: int

    def of_turn(self, episode: int, turn: int, place: int | str) -> seeds.Seed:
        """For the seat's `turn` in the meta-episode, which is at `place` in its `episode`."""
        return seeds.derive(self.seed, episode, turn)


@dataclasses.dataclass(frozen=True)
class Matchup:
    """All that decides a meta-episode, apart from the weights.

    Attributes:
      opponents: Who fills the other seats, going round from the one after the agent's `seat`.
      starts: The game's seed for each episode.
      group_seed: For a scripted opponent's draws, which the members of a group share.
      member_seed: For everything that is sampled.
      memory: What the agent remembers before it starts, as in the memory control.
      replayed: For each of the first episodes, actions that are played in the agent's place. They
        give opponents their memory, and are no part of the result.
      task: The seed of what lasts the whole meta-episode.
      game: The game's label.
      draws: The agent's, if they do not come from `member_seed`.
    """

    group: int
    opponents: Lineup
    seat: int
    starts: tuple[int, ...]
    group_seed: int
    member_seed: int
    held_out: bool = False
    agent: Contestant = AGENT
    memory: MemoryState = ()
    replayed: tuple[tuple[str | None, ...], ...] = ()
    task: int = 0
    game: str = MAIN
    draws: Draws | None = None

    @property
    def opponents_name(self) -> str:
        return lineup_name(self.opponents)


@dataclasses.dataclass(frozen=True)
class Turn:
    """One reply of a language model.

    Attributes:
      episode: From 1. A reflection has the number of the episode that it precedes.
      conversation: What the model was asked.
      prompt, response: The very tokens that the sampler read and drew. An endpoint has none.
      text: What an endpoint replied.
      dropped: How many entries of memory or events were left out of the prompt to fit it.
      action: What was sent to the game, or None if the reply held nothing.
      refusal: The reason that the game gave for refusing it, if any.
    """

    episode: int
    kind: TurnKind
    anchor: str
    conversation: Conversation
    prompt: Tokens
    response: Response
    text: str | None = None
    reward: float = 0.0
    penalty: float = 0.0
    invalid: bool = False
    cut_off: bool = False
    dropped: int = 0
    action: str | None = None
    refusal: str = ""

    def texts(self, codec: Codec) -> tuple[str, str]:
        """The prompt and the reply."""
        if self.text is not None:
            return self.conversation.messages[-1].text, self.text
        return codec.decode(self.prompt), codec.decode(self.response.tokens)


class OpponentTurn(NamedTuple):
    """All that is kept of a turn of a language model in another seat."""

    opponent: str
    episode: int
    invalid: bool


@dataclasses.dataclass(frozen=True)
class MetaEpisode:
    """A matchup played out: the agent's turns, and its outcome in each episode played."""

    matchup: Matchup
    turns: tuple[Turn, ...]
    outcomes: tuple[Outcome, ...]
    memory: MemoryState
    opponent_turns: tuple[OpponentTurn, ...] = ()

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
