"""Makes levels by carving a floor and pulling boxes off their targets."""

import dataclasses
import functools
import random
from collections.abc import Iterator

from mage_jax.games import tasks
from mage_jax.games.sokoban import solver
from mage_jax.games.sokoban.level import Level, cells

# Budgets count positions, never seconds, so that a seed gives the same level on any machine.
_PULL_BUDGET = 20_000
_CONFIRM_BUDGET = 50_000
_TRIAL_BUDGET = 1_000_000
_COST_OF_CARVING = 100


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
            solution = solver.solve(level, _CONFIRM_BUDGET).solution or ()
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
