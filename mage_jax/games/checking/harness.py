"""Plays a game under watch, so that a broken promise is reported with the moves that led to it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mage_jax import seeds
from mage_jax.errors import UserError, origin
from mage_jax.games.checking.values import Fault, check_mover, check_outcome, check_view
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, View, plain


@dataclasses.dataclass(frozen=True)
class Moment:
    """All that can be observed of an episode between two moves."""

    to_move: int | None
    views: tuple[View, ...]
    outcomes: tuple[Outcome, ...]

    def difference(self, other: "Moment") -> str:
        """The first part that differs, in words."""
        parts: list[tuple[str, Any, Any]] = []
        for seat, (mine, theirs) in enumerate(zip(self.views, other.views, strict=True)):
            for field in dataclasses.fields(View):
                name = field.name
                parts.append((f"view({seat}).{name}", getattr(mine, name), getattr(theirs, name)))
            parts.append((f"outcome({seat})", self.outcomes[seat], other.outcomes[seat]))
        parts.append(("to_move()", self.to_move, other.to_move))
        return next(f"{name} was {a!r}, then {b!r}" for name, a, b in parts if a != b)


@dataclasses.dataclass(frozen=True)
class Record:
    """An episode as it was first played. Action i led from moment i to moment i + 1."""

    actions: list[str]
    moments: list[Moment]
    refused: int = 0  # Guesses at an open action that used up a turn.


@dataclasses.dataclass
class Harness:
    """One start of the game, and the actions that have been played from it most recently."""

    game: Game
    seed: int
    held_out: bool
    played: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def task(self) -> Game:
        """What starts the episodes, as it does all those of a meta-episode."""
        return self.draw_task()

    def draw_task(self, offset: int = 0) -> Game:
        task = self.game.with_task(seeds.derive("task", self.seed, offset), self.held_out)
        if not isinstance(task, Game):
            raise Fault(f"with_task() must return a mage_jax.Game, but returned {task!r}.")
        return task

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            raise UserError(self._describe(str(fault))) from None
        except UserError:
            raise
        except Exception as error:
            raise UserError(self._describe(origin(error))) from error

    @contextlib.contextmanager
    def episode(self, offset: int = 0, task: Game | None = None) -> Iterator[Episode]:
        """A new episode of this harness's seed, or of one that is `offset` away."""
        seed = self.seed - offset if self.seed >= offset else self.seed + offset
        episode = (task or self.task).start(seed, self.held_out)
        if not isinstance(episode, Episode):
            raise Fault(f"start() must return a mage_jax.Episode, but returned {episode!r}.")
        self.played = []
        with contextlib.closing(episode):
            yield episode

    def observe(self, episode: Episode) -> Moment:
        seats = range(self.game.seats)
        moment = Moment(
            episode.to_move(), tuple(map(episode.view, seats)), tuple(map(episode.outcome, seats))
        )
        _check_moment(moment)
        return moment

    def expect(self, episode: Episode, expected: Moment, fault: str, advice: str) -> None:
        found = self.observe(episode)
        if found != expected:
            raise Fault(f"{fault}: {expected.difference(found)}. {advice}")

    def _describe(self, fault: str) -> str:
        moves = f"the actions {self.played}" if self.played else "no actions"
        if len(self.played) > 20:
            moves = f"{len(self.played)} actions that end with {self.played[-5:]}"
        where = f"start({self.seed}, held_out={self.held_out}) and {moves}"
        return f"{type(self.game).__name__}: {fault} Seen after {where}."


def play_out(
    harness: Harness,
    episode: Episode,
    choose: Callable[[Episode, Sequence[str]], str],
    on_refusal: Callable[[int, str, Sequence[str]], None] = lambda seat, action, actions: None,
) -> Record:
    """Plays until the episode is over or the seat to move has no turns left.

    Args:
      on_refusal: Is told of an action that is refused and was not listed, which uses up a turn.
    """
    record = Record([], [harness.observe(episode)])
    turns_left, refused = [harness.game.max_turns] * harness.game.seats, 0
    while (seat := (before := record.moments[-1]).to_move) is not None and turns_left[seat]:
        turns_left[seat] -= 1
        harness.expect(episode, before, "Looking at an episode changed it", "Only play() may.")
        action = choose(episode, before.views[seat].actions)
        try:
            episode.play(action)
        except IllegalAction:
            if action not in before.views[seat].actions:
                on_refusal(seat, action, before.views[seat].actions)
                refused += 1
                continue
            raise Fault(f"View.actions lists {action!r}, but play() calls it illegal.") from None
        harness.played.append(action)
        record.actions.append(action)
        record.moments.append(harness.observe(episode))
        for old, new in zip(before.views, record.moments[-1].views, strict=True):
            if new.events[: len(old.events)] != old.events:
                raise Fault(
                    f"Events were rewritten, from {old.events} to {new.events}. Only append to "
                    "them, and put what changes in View.situation."
                )
    return dataclasses.replace(record, refused=refused)


def follow(
    harness: Harness, record: Record, episodes: Sequence[Episode], fault: str, advice: str
) -> Iterator[Moment]:
    """Replays `record` in all of `episodes` in step, and pauses before each move."""
    for number, moment in enumerate(record.moments):
        for episode in episodes:
            harness.expect(episode, moment, fault, advice)
        if number < len(record.actions):
            yield moment
            action = record.actions[number]
            try:
                for episode in episodes:
                    episode.play(action)
            except IllegalAction:
                raise Fault(f"{fault}: {action!r} was legal, then not. {advice}") from None
            harness.played.append(action)


def _check_moment(moment: Moment) -> None:
    check_mover(moment.to_move, len(moment.views))
    for view, outcome in zip(moment.views, moment.outcomes, strict=True):
        check_view(view)
        check_outcome(outcome)
    actions = () if moment.to_move is None else moment.views[moment.to_move].actions
    if len(set(map(plain, actions)) - {""}) < len(actions):
        raise Fault(f"Actions must not be blank, and differ beyond case and spaces: {actions}.")
