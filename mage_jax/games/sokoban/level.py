"""A Sokoban position, and the one rule of the game."""

import dataclasses
from collections.abc import Iterator

DIRECTIONS = ("up", "down", "left", "right")


@dataclasses.dataclass(frozen=True, slots=True)
class Level:
    """A position. Cells are numbered by rows from 0, and a set of cells is a bit mask.

    The border is all wall, so a step from a floor cell never leaves the grid.

    Attributes:
      floor: Every cell that is not a wall, including those with a target, a box or the player.
      player: The number of the player's cell.
    """

    width: int
    height: int
    floor: int
    targets: int
    boxes: int
    player: int

    @property
    def steps(self) -> tuple[int, ...]:
        """What each of `DIRECTIONS` adds to a cell's number."""
        return (-self.width, self.width, -1, 1)

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets

    def placed(self, boxes: int, player: int) -> "Level":
        """The same room with the boxes and the player elsewhere."""
        return Level(self.width, self.height, self.floor, self.targets, boxes, player)

    def moved(self, direction: str) -> "Level":
        step = self.steps[DIRECTIONS.index(direction)]
        return self.placed(*move(self.floor, self.boxes, self.player, step))

    def draw(self) -> str:
        symbols = [self._symbol(cell) for cell in range(self.width * self.height)]
        starts = range(0, len(symbols), self.width)
        return "\n".join(" ".join(symbols[start : start + self.width]) for start in starts)

    def _symbol(self, cell: int) -> str:
        if not self.floor >> cell & 1:
            return "#"
        off_and_on_target = (
            "P+" if cell == self.player else "X*" if self.boxes >> cell & 1 else "_O"
        )
        return off_and_on_target[self.targets >> cell & 1]


def move(floor: int, boxes: int, player: int, step: int) -> tuple[int, int]:
    """The boxes and the player after a step, which changes nothing if it is blocked."""
    ahead = player + step
    if not floor >> ahead & 1:
        return boxes, player
    if not boxes >> ahead & 1:
        return boxes, ahead
    if not (floor & ~boxes) >> (ahead + step) & 1:
        return boxes, player
    return boxes ^ (1 << ahead) ^ (1 << (ahead + step)), ahead


def cells(mask: int) -> Iterator[int]:
    return (cell for cell in range(mask.bit_length()) if mask >> cell & 1)
