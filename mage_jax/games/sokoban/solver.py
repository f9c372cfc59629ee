"""Breadth-first search for a level's shortest solution."""

import dataclasses
import functools

from mage_jax.games.sokoban.level import DIRECTIONS, Level, cells, move

# More than the 16 × C(15, 3) = 7,280 positions of a 6×6 level with 3 boxes, so that up to that
# size every lost position is known to be lost.
_PROOF_BUDGET = 10_000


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
