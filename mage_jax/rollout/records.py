"""The values that pass between matchmaking, the game workers, credit and the learner."""

import bisect
import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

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


MemoryState = Any  # What JSON can hold. In every design, the empty tuple stands for a new memory.


class Stint(NamedTuple):
    """The opponents and the task from episode number `first`, counted from 0, until they change."""

    first: int
    opponents: Lineup
    task: int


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
      player: Who acts in the agent's seat, if the agent only writes the memory.
      switches: The later stints, in order.
      elapsed: How many episodes came before that of the first of `starts`.
      memory: What the agent remembers of those and the replayed ones, as in the memory control.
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
    player: Contestant | None = None
    switches: tuple[Stint, ...] = ()
    elapsed: int = 0

    @property
    def first_episode(self) -> int:
        """The number, from 1, of the first episode that the agent plays."""
        return self.elapsed + len(self.replayed) + 1

    def stint_at(self, index: int) -> Stint:
        """That of the episode of `starts[index]`."""
        passed = bisect.bisect(self.switches, self.elapsed + index, key=lambda each: each.first)
        return self.switches[passed - 1] if passed else Stint(0, self.opponents, self.task)

    @property
    def all_opponents(self) -> Lineup:
        """Those of every stint."""
        return self.opponents + tuple(each for stint in self.switches for each in stint.opponents)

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
      note: What a reflection gave the memory.
      memory: What it showed, in a design that does more than add each episode to the last.
      by_agent: False for a turn of `rollout.player`, which is never trained on.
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
    note: str | None = None
    memory: str | None = None
    by_agent: bool = True

    def texts(self, codec: Codec) -> tuple[str, str]:
        """The prompt and the reply."""
        if self.text is not None:
            return self.conversation.messages[-1].text, self.text
        return codec.decode(self.prompt), codec.decode(self.response.tokens)


@dataclasses.dataclass(frozen=True)
class RowOutcome(Outcome):
    """That of a chat task on a `row`. It is the task's forfeit unless the episode `finished`."""

    row: int = 0
    finished: bool = True


class OpponentTurn(NamedTuple):
    """All that is kept of a turn of a language model in another seat."""

    opponent: str
    episode: int
    invalid: bool


@dataclasses.dataclass(frozen=True)
class MetaEpisode:
    """A matchup played out: the agent's turns, and its outcome in each episode played.

    Attributes:
      memories: For the memory control, the state that some episodes began with, by their number.
    """

    matchup: Matchup
    turns: tuple[Turn, ...]
    outcomes: tuple[Outcome, ...]
    memories: Mapping[int, MemoryState] = dataclasses.field(default_factory=dict)
    opponent_turns: tuple[OpponentTurn, ...] = ()

    @property
    def notes(self) -> list[str | None]:
        """The last note that was written after each episode but the last, if any."""
        written = {turn.episode: turn.note for turn in self.turns if turn.kind == "reflect"}
        first = self.matchup.first_episode
        return [written.get(number) for number in range(first + 1, first + len(self.outcomes))]

    @property
    def row_outcomes(self) -> list[RowOutcome]:
        """Its outcomes, if it is of a chat task."""
        return [each for each in self.outcomes if isinstance(each, RowOutcome)]

    def own_metrics(self) -> Iterator[tuple[str, float]]:
        """Each episode's values of the game's own metrics, and of a chat task's, by name."""
        for outcome in self.outcomes:
            if outcome.metrics:
                yield from ((f"metric/{name}", value) for name, value in outcome.metrics.items())
        yield from (("unfinished_share", not each.finished) for each in self.row_outcomes)

    def scores_by_opponent(self) -> dict[Contestant, list[float]]:
        """The scores of the episodes in which each opponent had a seat."""
        scores = collections.defaultdict(list)
        for index, outcome in enumerate(self.outcomes):
            for opponent in dict.fromkeys(self.matchup.stint_at(index).opponents):
                scores[opponent].append(outcome.score)
        return scores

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
