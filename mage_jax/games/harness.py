"""Plays a game under watch, so that a broken promise is reported with the moves that led to it."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from mage_jax import seeds
from mage_jax.errors import UserError, origin
from mage_jax.games.episodes import Move, Player, moves_of
from mage_jax.games.protocol import Episode, Game, Outcome, View

QUICK_MOVES = 200
REFUSAL_CHANGED = ("An illegal action changed the episode", "Raise before changing anything.")

# What was read of an episode between two moves, under names such as "view(0).events".
Moment = dict[str, Any]
Choose = Callable[[Episode, View], str]


class Fault(Exception):
    """A broken promise. `Harness.reporting` adds how to reproduce it."""


@dataclasses.dataclass
class Harness:
    """One start of the game, and the actions that have been played from it most recently.

    Attributes:
      thorough: Whether to read every seat after every move, or only what a rollout reads.
    """

    game: Game
    seed: int
    held_out: bool
    thorough: bool
    played: list[Any] = dataclasses.field(default_factory=list)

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
            # Python turns a StopIteration into a RuntimeError on its way out of the loop.
            cause = error.__cause__ if isinstance(error.__cause__, StopIteration) else error
            raise UserError(self._describe(origin(cause))) from error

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

    def send(self, episode: Episode, choose: Choose) -> Iterator[Move]:
        """Plays `episode`, with `choose` in every seat."""
        return moves_of(self.game, episode, [_Chooser(episode, choose)] * self.game.seats)

    def watch(
        self, episode: Episode, choose: Choose, on_refusal: Callable[[Move], None] | None = None
    ) -> Iterator[Moment]:
        """Plays `episode`, and yields what is read of it at the start and after each move.

        A thorough harness leaves out the refused moves, once it has seen that they changed nothing.
        """
        self._mover(episode)
        yield (moment := self.observe(episode) if self.thorough else {})
        most_moves = None if self.thorough else QUICK_MOVES
        for move in itertools.islice(self.send(episode, choose), most_moves):
            if move.refusal and on_refusal:
                on_refusal(move)
            if move.refusal and move.action in move.view.actions:
                raise Fault(f"View.actions lists {move.action!r}, but play() calls it illegal.")
            if move.refusal and self.thorough:
                fault, advice = REFUSAL_CHANGED
                self.expect(episode, moment, f"{fault}, in play({move.action!r})", advice)
                continue
            if move.action is None and self.thorough:
                raise Fault("random_action() must return a string, but returned None.")
            self.played.append(move.action)
            self._mover(episode)
            if self.thorough:
                yield (moment := self.observe(episode))
            else:
                yield _read("seat", move.view, episode.outcome(move.seat))
        if not self.thorough and len(self.played) < QUICK_MOVES:
            yield self.observe(episode)

    def observe(self, episode: Episode) -> Moment:
        """All that can be read of `episode`."""
        moment: Moment = {}
        mover = self._mover(episode)
        for seat in range(self.game.seats):
            moment |= _read(seat, episode.view(seat), episode.outcome(seat))
        return moment | {"to_move()": mover}

    def expect(self, episode: Episode, expected: Moment, fault: str, advice: str) -> None:
        compare(expected, self.observe(episode), fault, advice)

    def _mover(self, episode: Episode) -> int | None:
        mover, seats = episode.to_move(), self.game.seats
        if mover is not None and mover not in range(seats):
            raise Fault(f"to_move() returned {mover!r}, but seats is {seats}. Seats count from 0.")
        return mover

    def _describe(self, fault: str) -> str:
        moves = f"the actions {self.played}" if self.played else "no actions"
        if len(self.played) > 20:
            moves = f"{len(self.played)} actions that end with {self.played[-5:]}"
        where = f"start({self.seed}, held_out={self.held_out}) and {moves}"
        return f"{type(self.game).__name__}: {fault} Seen after {where}."


@dataclasses.dataclass
class _Chooser(Player):
    episode: Episode
    choose: Choose

    async def act(self, view: View) -> str:
        _check_view(view)
        return self.choose(self.episode, view)


def compare(expected: Moment, found: Moment, fault: str, advice: str) -> None:
    """Raises `fault`, with the first part that differs."""
    if expected.keys() != found.keys():
        raise Fault(f"{fault}: it ended after another number of moves. {advice}")
    for name, value in expected.items():
        if value != found[name]:
            raise Fault(f"{fault}: {name} was {value!r}, then {found[name]!r}. {advice}")


def is_outcome(value: object) -> bool:
    try:
        return isinstance(value, Outcome) and math.isfinite(value.reward + value.score)
    except TypeError:
        return False


def _read(seat: int | str, view: View, outcome: Outcome) -> Moment:
    _check_view(view)
    if not is_outcome(outcome):
        raise Fault(f"outcome() must return an Outcome of finite numbers, not {outcome!r}.")
    names = [field.name for field in dataclasses.fields(View)]
    moment = {f"view({seat}).{name}": getattr(view, name) for name in names}
    return moment | {f"outcome({seat})": outcome}


def _check_view(view: object) -> None:
    if not isinstance(view, View):
        raise Fault(f"view() must return a mage_jax.View, but returned {view!r}.")
    for name, texts in (("events", view.events), ("actions", view.actions)):
        if not isinstance(texts, tuple) or not all(isinstance(text, str) for text in texts):
            raise Fault(f"View.{name} must be a tuple or list of strings, but is {texts!r}.")
    if not isinstance(view.situation, str):
        raise Fault(f"View.situation must be a string, but is {view.situation!r}.")
