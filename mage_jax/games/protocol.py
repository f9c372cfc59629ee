"""What a game and an opponent must provide."""

import abc
import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence

from mage_jax.errors import UserError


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
      anchor: Equal for views that are the same situation.
    """

    events: tuple[str, ...]
    situation: str
    actions: tuple[str, ...]
    anchor: str


@dataclasses.dataclass(frozen=True, slots=True)
class Outcome:
    """One seat's totals for an episode so far.

    Attributes:
      reward: What training maximises. A turn is paid the change in it.
      score: What evaluation reports, in the game's own units.
      success: Whether the seat has won or solved the task.
    """

    reward: float = 0.0
    score: float = 0.0
    success: bool = False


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

    def close(self) -> None:  # noqa: B027
        """Called once when the episode is no longer needed, to hand back anything costly."""


class Opponent(abc.ABC):
    """A scripted player. It keeps no state between moves: one instance serves many episodes.

    Attributes:
      deterministic: True if `act` never uses `rng`, which lets evaluation be exact.
    """

    deterministic: bool = False

    @abc.abstractmethod
    def act(self, episode: Episode, rng: random.Random) -> str:
        """A legal action for the seat to move, using no randomness but `rng`."""


class Game(abc.ABC):
    """A game or family of tasks. The constructor's keyword arguments are `config.game.options`.

    Attributes:
      rules: Opens every prompt. It says what an action looks like, but not how to tag one.
      max_turns: The turns that a seat gets in one episode, invalid ones included.
      seats: 1 for a task, 2 for a game against an opponent.
      forfeit: With two seats, the game's worst outcome. A seat that runs out of turns gets it,
        and the other seat its opposite.
      deals: If set, the game has only this many equally likely starts, and `start` picks number
        `seed % deals`. Evaluation then enumerates them.
      held_out_tasks: If set, the held-out tasks are a list of this length, from which `start` picks
        number `seed % held_out_tasks`. Evaluation then starts from none of them twice.
    """

    rules: str
    max_turns: int
    seats: int = 1
    forfeit: Outcome = Outcome()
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
        """Exact reference scores against weighted opponents, or None if they are out of reach."""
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
    """

    memoryless: tuple[float, ...]
    best_possible: tuple[float, ...]
