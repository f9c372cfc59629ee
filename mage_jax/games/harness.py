"""Plays a game under watch, so that a broken promise is reported with the moves that led to it."""

import contextlib
import dataclasses
import functools
import math
import numbers
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mage_jax import seeds
from mage_jax.errors import UserError, origin
from mage_jax.games.protocol import (
    Episode,
    Game,
    IllegalAction,
    Outcome,
    RewardStructure,
    View,
    plain,
)


class Fault(Exception):
    """A broken promise. `Harness.reporting` adds how to reproduce it."""


def is_outcome(value: object) -> bool:
    try:
        return isinstance(value, Outcome) and math.isfinite(value.reward + value.score)
    except TypeError:
        return False


def check_mover(mover: object, seats: int) -> None:
    if mover is not None and mover not in range(seats):
        raise Fault(f"to_move() returned {mover!r}, but seats is {seats}. Seats count from 0.")


def check_view(view: object) -> None:
    if not isinstance(view, View):
        raise Fault(f"view() must return a mage_jax.View, but returned {view!r}.")
    for name, texts in (("events", view.events), ("actions", view.actions)):
        if not isinstance(texts, tuple) or not all(isinstance(text, str) for text in texts):
            raise Fault(f"View.{name} must be a tuple or list of strings, but is {texts!r}.")
    if not isinstance(view.situation, str):
        raise Fault(f"View.situation must be a string, but is {view.situation!r}.")


def check_outcome(outcome: object) -> None:
    if not is_outcome(outcome):
        raise Fault(f"outcome() must return an Outcome of finite numbers, not {outcome!r}.")


def check_forfeit(game: Game, outcomes: Sequence[Outcome]) -> None:
    """Raises if running out of turns would have been better than one of these final `outcomes`."""
    for outcome in outcomes:
        worse = outcome.reward < game.forfeit.reward or outcome.score < game.forfeit.score
        if worse or game.forfeit.success:
            raise Fault(
                f"Stalling would pay: forfeit is {game.forfeit}, but a seat ended with {outcome}. "
                "Set forfeit to the game's worst Outcome."
            )


def check_attributes(game: Game) -> None:
    """Raises `UserError` for an attribute that is missing, or that no rollout could use."""
    rules, max_turns = getattr(game, "rules", None), getattr(game, "max_turns", None)
    structures = typing.get_args(RewardStructure)
    requirements = {
        "rules": (isinstance(rules, str), "the text that opens every prompt"),
        "max_turns": (_is_count(max_turns), "the turns that a seat gets, a whole number from 1"),
        "seats": (_is_count(game.seats), "how many play, a whole number from 1"),
        "reward_structure": (game.reward_structure in (None, *structures), f"one of {structures}"),
    }
    for name, (met, meaning) in requirements.items():
        require(game, name, met, meaning)


def check_optional_attributes(game: Game) -> None:
    """Raises `UserError` for a value that a rollout can use, but that is surely a slip."""
    require(game, "rules", bool(game.rules.strip()), "the text that opens every prompt")
    require(game, "forfeit", is_outcome(game.forfeit), "the game's worst Outcome")
    for name in ("deals", "held_out_tasks"):
        count = getattr(game, name)
        require(game, name, count is None or _is_count(count), "None or a whole number from 1")


def require(game: Game, name: str, met: bool, meaning: str) -> None:
    if not met:
        found = repr(getattr(game, name)) if hasattr(game, name) else "missing"
        raise UserError(f"{type(game).__name__}.{name} is {found}. Set it to {meaning}.")


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 1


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
