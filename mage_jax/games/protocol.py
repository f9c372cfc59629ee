"""What a game and an opponent must provide."""

import abc
import copy
import dataclasses
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from mage_jax.errors import UserError

RewardStructure = Literal["zero_sum", "cooperative", "general_sum"]


class IllegalAction(Exception):
    """Raised by `Episode.play`, which must then have changed nothing."""


def plain(action: str) -> str:
    """`action` without case and spaces, which never tell two actions apart."""
    return "".join(action.split()).casefold()


@dataclasses.dataclass(frozen=True, slots=True)
class View:
    """What one seat can observe. Nothing in it may reveal hidden state or the opponent's name.

    Attributes:
      events: What has happened in this episode, oldest first, a line or a block each. Entries
        are only ever appended, so that prompts extend each other. Once the episode is over they
        include the result, and are what later episodes remember as history.
      situation: Shown after the events for this turn alone, such as the board. May be empty.
      actions: The legal actions, as the agent should spell them. Constrained decoding chooses
        among these; free text may also send others, such as a search query, to `Episode.play`.
        With none, the actions are open: the game judges whatever text it is sent.
      anchor: Equal for views that are the same situation.
    """

    events: tuple[str, ...]
    situation: str
    actions: tuple[str, ...]
    anchor: str

    def __post_init__(self) -> None:
        """Copies lists and arrays into tuples, so that a view never changes and can be hashed."""
        for name in ("events", "actions"):
            texts = getattr(self, name)
            if type(texts) is not tuple and isinstance(texts, Iterable) and type(texts) is not str:
                object.__setattr__(self, name, tuple(texts))
        if self.situation is None:
            object.__setattr__(self, "situation", "")
        if not isinstance(self.anchor, str):
            object.__setattr__(self, "anchor", str(self.anchor))


def with_feedback(view: View, feedback: str) -> View:
    """The last `view` of an episode, with any `feedback` as its final event."""
    if not feedback.strip():
        return view
    return dataclasses.replace(view, events=(*view.events, f"Feedback: {feedback.strip()}"))


@dataclasses.dataclass(frozen=True)  # With slots, it would be several times slower to pickle.
class Outcome:
    """One seat's totals for an episode so far.

    Attributes:
      reward: What training maximises. A turn is paid the change in it.
      score: What evaluation reports, in the game's own units.
      success: Whether the seat has won or solved the task.
      feedback: What the seat is told once the episode is over, for its memory.
      metrics: Numbers of your own, whose means reach the logs and the report.
    """

    reward: float = 0.0
    score: float = 0.0
    success: bool = False
    feedback: str = ""
    metrics: Mapping[str, float] | None = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        """Turns NumPy's numbers into Python's, which JSON can hold."""
        for name in ("reward", "score"):
            number = getattr(self, name)
            if type(number) not in (float, int) and hasattr(number, "__float__"):
                object.__setattr__(self, name, float(number))
        if type(self.success) is not bool:
            object.__setattr__(self, "success", bool(self.success))
        if type(self.feedback) is not str:
            raise UserError(f"An outcome's feedback is text, not {self.feedback!r:.60}.")
        if self.metrics is not None:
            try:
                metrics = {str(name): float(value) for name, value in self.metrics.items()}
            except (AttributeError, TypeError, ValueError) as error:
                raise UserError(
                    f"An outcome's metrics are numbers by name, not {self.metrics!r:.60}."
                ) from error
            object.__setattr__(self, "metrics", metrics)


class Episode(abc.ABC):
    """One game in progress, or one attempt at a task."""

    @abc.abstractmethod
    def to_move(self) -> int | None:
        """The seat whose turn it is, from 0, or None once the episode is over."""

    @abc.abstractmethod
    def view(self, seat: int) -> View:
        """What `seat` observes now. Also called after the end."""

    @abc.abstractmethod
    def play(self, action: str) -> None:
        """Acts for the seat to move, or raises `IllegalAction`.

        Text that differs from one of `View.actions` only in case and spaces arrives spelt as in
        that list. Any other text arrives as the model wrote it.
        """

    @abc.abstractmethod
    def outcome(self, seat: int) -> Outcome:
        """The totals of `seat` so far."""

    def random_action(self, rng: random.Random) -> str:
        """What `random`, the checks and a scripted warm start play. It must change nothing.

        This is a listed action, or where none is listed, a word of the view or a digit. A game
        with open actions should override it with text that is usually legal.
        """
        seat = self.to_move()
        assert seat is not None
        view = self.view(seat)
        if view.actions:
            return rng.choice(view.actions)
        words = re.findall(r"\w+", " ".join([*view.events[-2:], view.situation]))
        return rng.choice([*words, *"0123456789"])

    def play_nothing(self) -> None:  # noqa: B027
        """Called for a reply that holds no action, in case the game has a rule for that."""

    def last_action_was_invalid(self) -> bool:
        """Whether `play` applied the game's own rule for invalid moves, rather than raise."""
        return False

    def close(self) -> None:  # noqa: B027
        """Called once when the episode is no longer needed, to hand back anything costly."""


class SimultaneousEpisode(Episode):
    """An episode in which seats move at once. Each is asked in turn, and `resolve` gets all the
    answers together, so no view can show a choice too early."""

    _chosen: Mapping[int, str] = {}  # Replaced and never changed, so that no __init__ is needed.

    @abc.abstractmethod
    def movers(self) -> Sequence[int]:
        """The seats that move in this round, or none once the episode is over."""

    @abc.abstractmethod
    def resolve(self, actions: Mapping[int, str]) -> None:
        """Plays a round, given the action of each of its movers."""

    def to_move(self) -> int | None:
        for seat in self.movers():
            if seat not in self._chosen:
                return seat
        return None

    def play(self, action: str) -> None:
        seat = self.to_move()
        assert seat is not None
        if (listed := self.view(seat).actions) and action not in listed:
            raise IllegalAction(action)
        self._chosen = {**self._chosen, seat: action}
        if self.to_move() is None:
            actions, self._chosen = self._chosen, {}
            self.resolve(actions)


class Opponent(abc.ABC):
    """A scripted player. It keeps no state between moves: one instance serves many episodes.

    Attributes:
      deterministic: True if `act` never uses `rng`, which lets evaluation be exact.
    """

    deterministic: bool = False

    @abc.abstractmethod
    def act(self, episode: Episode, rng: random.Random) -> str:
        """A legal action for the seat to move, using no randomness but `rng`."""


class AdaptiveOpponent(Opponent):
    """A scripted player with a memory. Each meta-episode gets a copy of its own, which may keep
    whatever it likes in its attributes."""

    def fresh(self) -> "AdaptiveOpponent":
        """The copy for a new meta-episode. The instance that this is called on never plays."""
        return copy.deepcopy(self)

    @abc.abstractmethod
    def remember(self, episode: Episode, seat: int) -> None:
        """Called after each episode but the last, with the seat that this opponent had."""


def ready(opponent: Opponent) -> Opponent:
    """`opponent` as it starts a meta-episode."""
    return opponent.fresh() if isinstance(opponent, AdaptiveOpponent) else opponent


class Game(abc.ABC):
    """A game or family of tasks. The constructor's keyword arguments are `config.game.options`.

    Attributes:
      rules: Opens every prompt. It says what an action looks like, but not how to tag one.
      max_turns: The turns that a seat gets in one episode, invalid ones included.
      seats: How many play: 1 for a task.
      forfeit: With several seats, the game's worst outcome. A seat that runs out of turns gets it.
      reward_structure: Decides what the others then get: equal shares of its opposite if
        `zero_sum`, the same if `cooperative`, and what they had so far if `general_sum`. If None,
        it is worked out from random play.
      deals: If set, the game has only this many equally likely starts, and `start` picks number
        `seed % deals`. Evaluation then enumerates them.
      held_out_tasks: If set, the held-out tasks are a list of this length, from which `start` picks
        number `seed % held_out_tasks`. Evaluation then starts from none of them twice.
    """

    rules: str
    max_turns: int
    seats: int = 1
    forfeit: Outcome = Outcome()
    reward_structure: RewardStructure | None = None
    deals: int | None = None
    held_out_tasks: int | None = None

    @abc.abstractmethod
    def start(self, seed: int, held_out: bool) -> Episode:
        """A new episode, fully determined by the arguments.

        Args:
          seed: Decides the task and every chance draw; from 0 to 2**63 − 1. Many episodes with
            one seed can be in progress at once.
          held_out: Draw from the evaluation tasks, which training never sees if the game has
            enough of them.
        """

    def with_task(self, seed: int, held_out: bool) -> "Game":
        """The game that starts every episode of one meta-episode.

        Override it to draw what lasts that long, such as the arms of a bandit, and return a new
        game that holds it. The seed of `start` is then left with each episode's own chance.
        """
        return self

    def opponent(self, name: str) -> Opponent:
        """The scripted opponent called `name`, or `UserError`. Every game also has `random`."""
        raise UserError(f"Unknown opponent '{name}'. This game has only 'random'.")

    def notes(self, view: View) -> Mapping[str, str]:
        """Notes that a scripted warm start may write after an episode, by the name of their sort.

        They teach the form of a note, so they should describe the episode and give no advice.

        Args:
          view: The last view of the seat that writes.
        """
        return {"last_event": view.events[-1] if view.events else view.situation}

    def yardsticks(
        self, pool: Sequence[tuple[Opponent, float]], episodes: int, redeal: bool
    ) -> "Yardsticks | None":
        """Exact reference scores with the other seats drawn from `pool`; None if out of reach."""
        return None

    def exploitability(
        self, policy: Opponent | Callable[[Sequence[View]], Sequence[Sequence[float]]]
    ) -> float | None:
        """What a best response wins in one episode, averaged over seats, or None if out of reach.

        Args:
          policy: A script, or a function that is called once with every view in which a seat can
            move, and returns the probability of each view's actions.
        """
        return None


@dataclasses.dataclass(frozen=True, slots=True)
class Yardsticks:
    """Expected scores averaged over seats, one for each episode of a meta-episode.

    Attributes:
      memoryless: The best that a policy without memory can do.
      best_possible: The best that any policy can do in that episode, if it plays the earlier
        ones only to prepare for it.
      best_total: The best that any policy can do in all the episodes together, if that is known.
    """

    memoryless: tuple[float, ...]
    best_possible: tuple[float, ...]
    best_total: float | None = None


def has_tasks(game: Game) -> bool:
    """Whether `game` draws a task for each meta-episode."""
    return type(game).with_task is not Game.with_task
