"""A `ChatTask` and its data, in the shape of a game, which is how the rest of a run knows it."""

import copy
import functools
import inspect
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mage_jax import paths, seeds
from mage_jax.errors import UserError
from mage_jax.games.chat.rows import Row, group_rows, read_rows
from mage_jax.games.chat.task import ChatTask
from mage_jax.games.protocol import Episode, Game, Outcome, View
from mage_jax.games.tasks import MAX_TURNS, split

_NO_MOVES = "A chat task has no moves, so only a language model can play it, in train or eval."
_exhausted: dict[Iterable[Any], list[Any]] = {}  # What each generator held, for the next reader.


class TaskSet(Game):
    """The groups of `task`'s rows, a fifth of which are held out. They are read on first use.

    Attributes:
      file: Where they come from, unless that is an iterable.
    """

    def __init__(self, task: ChatTask, data: Any = None) -> None:
        self.task, self.name = task, type(task).__name__
        self.rules, self.max_turns, self.forfeit = task.rules, task.max_turns, task.forfeit
        if not inspect.iscoroutinefunction(task.run):
            raise UserError(f"In {self.name}, write 'async def run'.")
        if type(task.max_turns) is not int or not 1 <= task.max_turns <= MAX_TURNS:
            raise UserError(f"{self.name}.max_turns must be from 1 to {MAX_TURNS}.")
        self._data: Any = task.data if data is None else data
        self.file: Path | None = None
        if isinstance(self._data, str | os.PathLike):
            if not self._data:
                raise UserError(f"{self.name} needs `data`, or --config.game.options.data=FILE.")
            self.file = (_folder_of(task) if data is None else Path()) / paths.local(self._data)

    @functools.cached_property
    def groups(self) -> dict[bool, list[list[Row]]]:
        """By whether they are held out."""
        name = str(self.file or f"{self.name}.data")
        data: Any = self.file or self._data
        if not self.file and iter(data) is data:
            data = _exhausted.setdefault(data, list(data))
        groups = group_rows(read_rows(data, name), self.task.group_by, name)
        if len(groups) < 2:
            kind = f"values of '{self.task.group_by}'" if self.task.group_by else "distinct rows"
            raise UserError(f"{name} needs two {kind} or more, so that some can be held out.")
        training, held_out = split(groups, lambda key: key)
        return {False: [groups[key] for key in training], True: [groups[key] for key in held_out]}

    @property
    def held_out_tasks(self) -> int:  # type: ignore[override]
        return len(self.groups[True])

    def with_task(self, seed: int, held_out: bool) -> "TaskSet":
        """`rows` is what draws a task, as it needs to know how many episodes are wanted."""
        return self

    def rows(self, seed: int, held_out: bool, episodes: int) -> Sequence[Row]:
        """Up to so many rows of one group. In training, those of a longer one start anywhere."""
        group = self.groups[held_out][seed % len(self.groups[held_out])]
        if not self.task.group_by:
            return group * episodes
        first = 0 if held_out else seeds.derive(seed) % max(1, len(group) - episodes + 1)
        return group[first : first + episodes]

    def start(self, seed: int, held_out: bool) -> Episode:
        raise UserError(_NO_MOVES)


class ChatEpisode(Episode):
    """One row's episode, which the task's own code drives. This holds what has come of it."""

    def __init__(self, row: Row) -> None:
        self.number, self.fields = row.number, copy.deepcopy(dict(row.fields))
        self.events: tuple[str, ...] = ()
        self.ending: Outcome | None = None

    def to_move(self) -> int | None:
        return None if self.ending else 0

    def view(self, seat: int) -> View:
        return View(self.events, "", (), "")

    def play(self, action: str) -> None:
        raise UserError(_NO_MOVES)

    def outcome(self, seat: int) -> Outcome:
        return self.ending or Outcome()


def _folder_of(task: ChatTask) -> Path:
    """That of the file whose class names the data."""
    owner = next(each for each in type(task).__mro__ if "data" in vars(each))
    owner = type(task) if "data" in vars(task) else owner
    return Path(getattr(sys.modules[owner.__module__], "__file__", ".")).parent
