"""Sokoban's options, texts and rewards."""

import itertools
import re

from mage_jax import paths
from mage_jax.errors import UserError
from mage_jax.games import tasks
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, View
from mage_jax.games.sokoban import files
from mage_jax.games.sokoban.levels import (
    DIRECTIONS,
    Level,
    Recipe,
    generate,
    is_feasible,
    is_hopeless,
)

_MOVE = -0.1
_BOX_ON_TARGET = 1.0
_SOLVED = 10.0


class Sokoban(Game):
    """Score is the share of the boxes that stand on targets.

    Args:
      size: A generated level has this many rows and columns, its outer wall included.
      boxes: The boxes of a generated level.
      min_solution: The shortest solution of a generated level has at least this many moves.
      max_solution: It has at most this many.
      moves_per_turn: The most moves in one action.
      max_turns: The actions in one episode.
      levels: A file or folder of levels to play in place of generated ones.
      evaluation_levels: A file or folder of levels to evaluate on, in place of a fifth of `levels`.
    """

    def __init__(
        self,
        size: int = 6,
        boxes: int = 2,
        min_solution: int = 5,
        max_solution: int = 21,
        moves_per_turn: int = 3,
        max_turns: int = 7,
        levels: str = "",
        evaluation_levels: str = "",
    ) -> None:
        self._recipe = Recipe(
            size=tasks.check_integer("size", size, 5, 10),
            boxes=tasks.check_integer("boxes", boxes, 1, 4),
            max_solution=tasks.check_integer("max_solution", max_solution, 1, 100),
            min_solution=tasks.check_integer("min_solution", min_solution, 1, max_solution),
        )
        tasks.check_integer("moves_per_turn", moves_per_turn, 1, 3)
        self.max_turns = tasks.check_integer("max_turns", max_turns, 1, tasks.MAX_TURNS)
        self._from_files = _read_splits(
            tasks.check_text("levels", levels),
            tasks.check_text("evaluation_levels", evaluation_levels),
        )
        if self._from_files:
            self.held_out_tasks = len(self._from_files[True])
        else:
            _check_recipe(self._recipe, moves_per_turn * max_turns)
        self._actions = tuple(
            " ".join(moves)
            for length in range(1, moves_per_turn + 1)
            for moves in itertools.product(DIRECTIONS, repeat=length)
        )
        answer = f"one to {moves_per_turn} moves" if moves_per_turn > 1 else "one move"
        example = " ".join(("up", "left", "left")[:moves_per_turn])
        self.rules = (
            f"Sokoban. Push every box onto a target within {max_turns} turns. "
            "You push one box at a time by walking into it, and can never pull. "
            "In the grid, # is a wall, _ floor, O a target, X a box, * a box on a target, "
            "P you, and + you on a target. "
            f"The moves are up, down, left and right. Answer with {answer}, such as {example}."
        )

    def level(self, seed: int, held_out: bool) -> Level:
        """The level that `start` plays."""
        if self._from_files is None:
            return generate(self._recipe, seed, held_out)
        levels = self._from_files[held_out]
        return levels[seed % len(levels)]

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Attempt(self.level(seed, held_out), self._actions)


def _read_splits(levels: str, evaluation_levels: str) -> tuple[list[Level], list[Level]] | None:
    if not levels:
        if evaluation_levels:
            raise UserError("game.options.evaluation_levels needs game.options.levels too.")
        return None
    training = files.read_levels(paths.local(levels))
    if not evaluation_levels:
        return tasks.split(training, Level.draw)
    held_out = dict.fromkeys(files.read_levels(paths.local(evaluation_levels)))
    training = [level for level in dict.fromkeys(training) if level not in held_out]
    if not training:
        raise UserError(
            f"Every level of {levels} is also in {evaluation_levels}, which leaves none to train "
            "on. Without game.options.evaluation_levels, a fifth of them is held out."
        )
    return training, list(held_out)


def _check_recipe(recipe: Recipe, moves_per_episode: int) -> None:
    if recipe.max_solution > moves_per_episode:
        raise UserError(
            f"A level may need max_solution={recipe.max_solution} moves, but an episode has only "
            f"max_turns × moves_per_turn = {moves_per_episode}. Change one of these game.options."
        )
    if not all(is_feasible(recipe, held_out) for held_out in (False, True)):
        raise UserError(
            f"Found no Sokoban level with size={recipe.size}, boxes={recipe.boxes} and a shortest "
            f"solution of {recipe.min_solution} to {recipe.max_solution} moves. "
            "Widen game.options.min_solution and max_solution, or use fewer boxes."
        )


class _Attempt(Episode):
    def __init__(self, level: Level, actions: tuple[str, ...]) -> None:
        self._level = level
        self._actions = actions
        self._events: tuple[str, ...] = (f"The level starts as:\n{level.draw()}",)
        self._reward = 0.0
        self._over = False

    def to_move(self) -> int | None:
        return None if self._over else 0

    def view(self, seat: int) -> View:
        grid = self._level.draw()
        return View(self._events, grid, () if self._over else self._actions, grid)

    def play(self, action: str) -> None:
        directions = re.findall(r"\w+", action.lower())
        if self._over or " ".join(directions) not in self._actions:
            raise IllegalAction(action)
        sentences = []
        for direction in directions:
            sentences += self._move(direction)
            if self._over:
                break
        self._events += (" ".join(sentences),)

    def outcome(self, seat: int) -> Outcome:
        score = _on_target(self._level) / self._level.boxes.bit_count()
        return Outcome(self._reward, score, self._level.solved)

    def _move(self, direction: str) -> list[str]:
        before, after = self._level, self._level.moved(direction)
        gained = _on_target(after) - _on_target(before)
        self._level = after
        self._reward += _MOVE + _BOX_ON_TARGET * gained + _SOLVED * after.solved
        if after.player == before.player:
            return [f"You cannot move {direction}."]
        if after.boxes == before.boxes:
            return [f"You move {direction}."]
        sentences = [f"You push a box {direction}."]
        if gained:
            sentences.append("It lands on a target." if gained > 0 else "It leaves a target.")
        # A walk can be undone, so only a push can lose the level.
        self._over = after.solved or is_hopeless(after)
        if self._over:
            sentences.append("You win." if after.solved else "No solution is left. You lose.")
        return sentences


def _on_target(level: Level) -> int:
    return (level.boxes & level.targets).bit_count()
