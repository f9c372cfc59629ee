"""MineSweeper as LaMer plays it: no flags, and one safe cell open at the start."""

import dataclasses
import functools
import random
import re

from mage_jax.games import tasks
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, View

_WIN = 10.0
_SEVERAL_CELLS = 2.0
_ONE_CELL = 0.5
_MINE = -0.1
_NO_CHANGE = -1.0

_CELL = re.compile(r"[(\[\s]*(\d{1,3})[,\s]+(\d{1,3})[)\]\s]*")


class MineSweeper(Game):
    """Score is the share of the safe cells, of those closed at the start, that the agent opens.

    Args:
      size: The board has this many rows and columns.
      mines: At most half of the cells.
      max_turns: The cells that the agent may try in one episode.
    """

    def __init__(self, size: int = 6, mines: int = 3, max_turns: int = 7) -> None:
        self._size = tasks.check_integer("size", size, 3, 20)
        self._mines = tasks.check_integer("mines", mines, 1, size * size // 2)
        self.max_turns = tasks.check_integer("max_turns", max_turns, 1, tasks.MAX_TURNS)
        self.rules = (
            f"MineSweeper. The {size} by {size} board hides {mines} mine{'s' * (mines > 1)}. "
            "A closed cell is drawn as #. "
            "An open cell shows how many of its eight neighbours are mines, "
            "and a 0 opens them all. "
            f"Open every safe cell within {max_turns} turns to win. Opening a mine loses. "
            "Name the cell to open as row,column, counting from 1 at the top left, such as 1,2."
        )

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Sweep(_deal(self._size, self._mines, seed, held_out))


@dataclasses.dataclass(frozen=True, slots=True)
class _Board:
    """Cells are numbered by rows from 0.

    Attributes:
      symbols: What each cell shows once it is open: a digit, or * for a mine.
      first: The cell that is opened for the agent.
    """

    size: int
    symbols: str
    first: int

    def flood(self, cell: int) -> set[int]:
        """The cells that open with `cell`."""
        opened, frontier = {cell}, [cell]
        for current in frontier:
            if self.symbols[current] == "0":
                fresh = _neighbours(self.size)[current] - opened
                opened |= fresh
                frontier.extend(fresh)
        return opened


@functools.lru_cache(maxsize=4096)
def _deal(size: int, mines: int, seed: int, held_out: bool) -> _Board:
    rng = random.Random(seed)
    while True:
        first, *mined = rng.sample(range(size * size), mines + 1)
        symbols = "".join(
            "*" if cell in mined else str(len(around.intersection(mined)))
            for cell, around in enumerate(_neighbours(size))
        )
        board = _Board(size, symbols, first)
        opened = board.flood(first)
        already_won = len(opened) == size * size - mines
        # First cells that open the same area pose the same task, so it is the area that counts.
        if not already_won and tasks.is_held_out(f"{symbols}{sorted(opened)}") == held_out:
            return board


@functools.cache
def _neighbours(size: int) -> tuple[frozenset[int], ...]:
    def near(index: int) -> range:
        return range(max(index - 1, 0), min(index + 2, size))

    return tuple(
        frozenset(r * size + c for r in near(row) for c in near(column) if (r, c) != (row, column))
        for row in range(size)
        for column in range(size)
    )


@functools.cache
def _names(size: int) -> tuple[str, ...]:
    return tuple(f"{cell // size + 1},{cell % size + 1}" for cell in range(size * size))


class _Sweep(Episode):
    def __init__(self, board: _Board) -> None:
        self._board = board
        self._names = _names(board.size)
        self._shown = ["#"] * len(board.symbols)
        self._open(board.first)
        self._safe_at_start = self._safe_left = self._shown.count("#") - board.symbols.count("*")
        self._events: tuple[str, ...] = (f"The game opens {self._names[board.first]}.",)
        self._reward = 0.0
        self._over = False

    def to_move(self) -> int | None:
        return None if self._over else 0

    def view(self, seat: int) -> View:
        size, shown = self._board.size, self._shown
        grid = "\n".join(" ".join(shown[row : row + size]) for row in range(0, len(shown), size))
        closed = [name for name, symbol in zip(self._names, shown, strict=True) if symbol == "#"]
        return View(self._events, grid, () if self._over else tuple(closed), grid)

    def play(self, action: str) -> None:
        match, size = _CELL.fullmatch(action), self._board.size
        if self._over or not match or not all(1 <= int(part) <= size for part in match.groups()):
            raise IllegalAction(action)
        cell = (int(match[1]) - 1) * size + int(match[2]) - 1
        reward, result = self._click(cell)
        self._reward += reward
        self._events += (f"You open {self._names[cell]}{result}.",)

    def outcome(self, seat: int) -> Outcome:
        score = 1 - self._safe_left / self._safe_at_start
        return Outcome(self._reward, score, self._safe_left == 0)

    def _click(self, cell: int) -> tuple[float, str]:
        if self._shown[cell] != "#":
            return _NO_CHANGE, ", which was open already"
        opened, symbol = self._open(cell), self._board.symbols[cell]
        if symbol == "*":
            self._over = True
            return _MINE, " and hit a mine. You lose"
        self._safe_left -= opened
        if self._safe_left == 0:
            self._over = True
            return _WIN, ", which is safe. You win"
        return _ONE_CELL if opened == 1 else _SEVERAL_CELLS, ", which is safe"

    def _open(self, cell: int) -> int:
        """Opens `cell` with its flood, and counts the cells that were closed."""
        fresh = [other for other in self._board.flood(cell) if self._shown[other] == "#"]
        for other in fresh:
            self._shown[other] = self._board.symbols[other]
        return len(fresh)
