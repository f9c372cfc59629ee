"""Sokoban's levels: how a move changes one, its shortest solution, and how to make new ones."""

import dataclasses
import functools
import random
from collections.abc import Iterator

from mage_jax.games import tasks

DIRECTIONS = ("up", "down", "left", "right")

# Budgets count positions, never seconds, so that a seed gives the same level on any machine.
# This one is more than the 16 × C(15, 3) = 7,280 positions of a 6×6 level with 3 boxes, so that
# up to that size every lost position is known to be lost.
_PROOF_BUDGET = 10_000
_PULL_BUDGET = 20_000
_CONFIRM_BUDGET = 50_000
_TRIAL_BUDGET = 1_000_000
_COST_OF_CARVING = 100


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


@dataclasses.dataclass(frozen=True, slots=True)
class Search:
    """What a search found.

    Attributes:
      solution: A shortest list of directions, or None if none was found.
      hopeless: Whether it is proven that there is none. Running out of budget proves nothing.
    """

    solution: tuple[str, ...] | None
    hopeless: bool


def solve(level: Level, budget: int) -> Search:
    """Searches at most `budget` positions."""
    dead = _dead_cells(level.floor, level.targets, level.steps)
    moves = tuple(zip(DIRECTIONS, level.steps, strict=True))
    seen = {(level.boxes, level.player)}
    queue: list[tuple[int, int, tuple[str, ...]]] = [(level.boxes, level.player, ())]
    for searched, (boxes, player, path) in enumerate(queue):
        if boxes == level.targets:
            return Search(path, hopeless=False)
        if searched == budget:
            return Search(None, hopeless=False)
        for direction, step in moves:
            position = move(level.floor, boxes, player, step)
            if position not in seen and not position[0] & dead:
                seen.add(position)
                queue.append((*position, (*path, direction)))
    return Search(None, hopeless=True)


@functools.lru_cache(maxsize=65_536)
def is_hopeless(level: Level) -> bool:
    """Whether a search of fixed size proves that the level cannot be solved."""
    return solve(level, _PROOF_BUDGET).hopeless


@functools.lru_cache(maxsize=4096)
def _dead_cells(floor: int, targets: int, steps: tuple[int, ...]) -> int:
    """The cells from which even a lone box can never be pushed to a target."""
    alive, frontier = targets, list(cells(targets))
    for cell in frontier:
        for step in steps:
            origin = cell + step
            if (floor & ~alive) >> origin & 1 and floor >> (origin + step) & 1:
                alive |= 1 << origin
                frontier.append(origin)
    return floor & ~alive


@dataclasses.dataclass(frozen=True, slots=True)
class Recipe:
    """The kind of level to make. Solutions are measured in moves, and are the shortest ones."""

    size: int
    boxes: int
    min_solution: int
    max_solution: int


@functools.lru_cache(maxsize=4096)
def generate(recipe: Recipe, seed: int, held_out: bool) -> Level:
    """The level of a seed. Ends only for a recipe that `is_feasible`."""
    return next(level for level, _ in _attempts(recipe, seed, held_out) if level)


def is_feasible(recipe: Recipe, held_out: bool) -> bool:
    """Whether a level turns up within a few seconds' work."""
    spent = 0
    for level, cost in _attempts(recipe, 0, held_out):
        spent += cost
        if level or spent > _TRIAL_BUDGET:
            break
    return level is not None


def _attempts(recipe: Recipe, seed: int, held_out: bool) -> Iterator[tuple[Level | None, int]]:
    """For ever, a level or None, and the number of positions that the attempt cost."""
    rng = random.Random(seed)
    while True:
        room = _carve(recipe, rng)
        distances = _pull(room, recipe.max_solution)
        cost = _COST_OF_CARVING + len(distances)
        starts = [
            (boxes, player)
            for (boxes, player), distance in distances.items()
            if distance >= recipe.min_solution and not boxes & room.targets
        ]
        rng.shuffle(starts)
        levels = (room.placed(*start) for start in starts)
        level = next((one for one in levels if tasks.is_held_out(one.draw()) == held_out), None)
        if level:
            solution = solve(level, _CONFIRM_BUDGET).solution or ()
            if not recipe.min_solution <= len(solution) <= recipe.max_solution:
                level, cost = None, cost + _CONFIRM_BUDGET
        yield level, cost


def _carve(recipe: Recipe, rng: random.Random) -> Level:
    """A solved level, whose floor is the track of a random walk."""
    size = recipe.size
    inside = [row * size + column for row in range(1, size - 1) for column in range(1, size - 1)]
    area = rng.randint(len(inside) * 2 // 3, len(inside))
    cell, floor = rng.choice(inside), 0
    while floor.bit_count() < area:
        floor |= 1 << cell
        ahead = cell + rng.choice((-size, size, -1, 1))
        if ahead in inside:
            cell = ahead
    player, *boxes = rng.sample(list(cells(floor)), recipe.boxes + 1)
    targets = sum(1 << box for box in boxes)
    return Level(size, size, floor, targets, targets, player)


def _pull(room: Level, max_distance: int) -> dict[tuple[int, int], int]:
    """Plays backwards from every solved position, breadth first.

    Returns:
      For each (boxes, player) reached, the length of its shortest solution.
    """
    queue = [(room.targets, player) for player in cells(room.floor & ~room.targets)]
    distances = dict.fromkeys(queue, 0)
    steps = room.steps
    for boxes, player in queue:
        distance = distances[boxes, player] + 1
        if distance > max_distance or len(distances) > _PULL_BUDGET:
            break
        for step in steps:
            back, ahead = player - step, player + step
            if not (room.floor & ~boxes) >> back & 1:
                continue
            earlier = [(boxes, back)]
            if boxes >> ahead & 1:
                earlier.append((boxes ^ (1 << ahead) ^ (1 << player), back))
            for position in earlier:
                if position not in distances:
                    distances[position] = distance
                    queue.append(position)
    return distances
