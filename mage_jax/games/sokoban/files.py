"""Reads levels in the usual text notation, as in Boxoban and `.xsb` files."""

import codecs
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from mage_jax.errors import UserError
from mage_jax.games import tasks
from mage_jax.games.sokoban.levels import Level

_MAX_MEGABYTES = 16
_MAX_LEVELS = 100_000
_MAX_SIDE = 64
_SUFFIXES = (".sok", ".txt", ".xsb")

_AS_SPACE = str.maketrans("-_\N{NO-BREAK SPACE}", "   ")
_FOREIGN = re.compile(r"[^#@+$*. ]")
_BETWEEN_WALLS = re.compile(r"#+[^#]+#")
_TITLE = re.compile(r"[A-Za-z][a-z]|[A-Z]{4}|^[#\d ]+$")
_COMMENT_BLOCK = re.compile(r"(?ims)^[ \t]*comment:[ \t]*$.*?^[ \t]*comment[-_]end:")

_RUN_LENGTH_ROWS = re.compile(r"(?=.*#)(?=.*[|\d])[\d#@+$*. |()]*[#|)]")
_RUN = re.compile(r"(\d+)([#@+$*. ])")
_GROUP = re.compile(r"(\d*)\(([^()]*)\)")

_Cell = tuple[int, int]


def read_levels(path: Path) -> list[Level]:
    """The levels of a file, or of the level files in a folder, in their order."""
    files = [path]
    if path.is_dir():
        # Names that start with a dot are an editor's or an archiver's own files.
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)
    levels: list[Level] = []
    for file in files:
        for lines, rows in _drawings(_decode(tasks.read_bytes(file, _MAX_MEGABYTES))):
            levels.append(_level(rows, file, lines))
            if len(levels) > _MAX_LEVELS:
                raise UserError(f"{path} holds over {_MAX_LEVELS:,} levels. Use a part of it.")
    if not levels:
        raise UserError(
            f"Found no Sokoban level in {path}. A level is drawn row by row, with # for a wall, "
            f"@ for the player, $ for a box and . for a target, in a {'/'.join(_SUFFIXES)} file."
        )
    return levels


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:  # Older collections have Latin-1 titles.
            text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    # Files that were joined together have byte-order marks in the middle too.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))


def _drawings(text: str) -> Iterator[tuple[list[int], list[str]]]:
    """Each run of rows, with the line that each is on. Titles, notes and comments fall away."""
    text = _COMMENT_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)
    lines = [line.partition(";")[0].translate(_AS_SPACE).rstrip() for line in text.split("\n")]
    numbered = [(number, row) for number, line in enumerate(lines, 1) for row in _expanded(line)]
    for are_rows, run in itertools.groupby(numbered, key=lambda each: _is_row(each[1])):
        numbers, rows = zip(*run, strict=True)
        if are_rows and "".join(rows).strip("# \t"):  # Walls alone are a ruler or a frame.
            yield list(numbers), textwrap.dedent("\n".join(rows)).split("\n")


def _expanded(line: str) -> list[str]:
    """The rows of a line. In run-length notation, "3#" is "###" and "|" ends a row."""
    if not _RUN_LENGTH_ROWS.fullmatch(line):
        return [line]

    def repeated(run: re.Match) -> str:
        """Whatever is cut off here would be over the limit anyway."""
        return (run[2] * min(int(run[1][:4] or 1), _MAX_SIDE + 1))[: 2 * _MAX_SIDE**2]

    line = _RUN.sub(repeated, line)
    while _GROUP.search(line) and len(line) <= 2 * _MAX_SIDE**2:
        line = _GROUP.sub(repeated, line)
    return [row.rstrip() for row in line.removesuffix("|").split("|")]


def _is_row(line: str) -> bool:
    """A row with a stray character still counts, or its level could vanish without a word."""
    line = line.lstrip()
    if not _FOREIGN.search(line):
        return "#" in line
    if _BETWEEN_WALLS.match(line):
        return "$" in line or not _TITLE.search(line)
    return "#" in line and "$" in line and not _TITLE.search(line)


def _level(rows: list[str], file: Path, lines: list[int]) -> Level:
    def fault(problem: str, row: int = 0) -> UserError:
        return UserError(f"{file}, line {lines[row]}: {problem}.")

    if max(len(rows), *map(len, rows)) > _MAX_SIDE:
        raise fault(f"the level is over the limit of {_MAX_SIDE} by {_MAX_SIDE} cells")
    for row, line in enumerate(rows):
        if foreign := _FOREIGN.search(line):
            raise fault(f"{foreign[0]!r} is none of # @ + $ * . - _ or a space", row)
    grid = {(r, c): symbol for r, line in enumerate(rows) for c, symbol in enumerate(line)}
    players = [cell for cell, symbol in grid.items() if symbol in "@+"]
    if len(players) != 1:
        raise fault(f"the level has {len(players)} players (@ or +), but needs exactly one")

    floor, frontier = set(players), list(players)
    for row, column in frontier:
        for cell in (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1):
            if cell not in grid:
                raise fault(f"the outer wall has a gap near column {column + 1}", row)
            if grid[cell] != "#" and cell not in floor:
                floor.add(cell)
                frontier.append(cell)
    for (row, column), symbol in grid.items():
        # A walled-off * is a common ornament, and does no harm.
        if symbol in "$." and (row, column) not in floor:
            raise fault(f"the {symbol} in column {column + 1} is walled off from the player", row)

    level = _cropped({cell: grid[cell] for cell in floor})
    boxes, targets = level.boxes.bit_count(), level.targets.bit_count()
    if boxes != targets:
        raise fault(f"the level's boxes ({boxes}) and targets ({targets}) differ in number")
    if level.solved:
        raise fault("the level has no box left to push")
    return level


def _cropped(floor: dict[_Cell, str]) -> Level:
    """The floor inside one ring of wall, so that indents and ornaments make no new level."""
    rows, columns = zip(*floor, strict=True)
    top, left = min(rows) - 1, min(columns) - 1
    height, width = max(rows) + 2 - top, max(columns) + 2 - left

    def mask(symbols: Iterable[str]) -> int:
        return sum(1 << (r - top) * width + c - left for r, c in floor if floor[r, c] in symbols)

    player = mask("@+").bit_length() - 1
    return Level(width, height, mask("@+$*. "), mask(".+*"), mask("$*"), player)
