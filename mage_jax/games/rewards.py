"""How the seats' scores relate to each other, and what that means for a forfeit."""

import contextlib
import math
import random
import typing
from collections.abc import Sequence

from mage_jax import seeds
from mage_jax.games.protocol import Game, Outcome, RewardStructure
from mage_jax.games.random_play import random_moves

_MOST_EPISODES, _ENOUGH_RESULTS = 256, 16
_MOST_MOVES = 20_000


def structure(game: Game) -> RewardStructure:
    """The game's own `reward_structure`, or else the one that the results of random play fit."""
    if game.reward_structure or game.seats == 1:
        return game.reward_structure or "general_sum"
    results = _decided_results(game)
    kinds = typing.get_args(RewardStructure) if results else ()
    return next((k for k in kinds if all(fits(k, each) for each in results)), "general_sum")


def fits(kind: RewardStructure, scores: Sequence[float]) -> bool:
    """Whether a game of this `kind` can end with these `scores`, one for each seat."""
    if kind == "zero_sum":
        return abs(math.fsum(scores)) <= 1e-6 * max(map(abs, scores))
    return kind == "general_sum" or len(set(scores)) == 1


def after_forfeit(game: Game, kind: RewardStructure, so_far: Outcome, stalled: bool) -> Outcome:
    """A seat's outcome once it has `stalled`, or another seat has, by running out of turns."""
    worst, others = game.forfeit, game.seats - 1
    if stalled or kind == "cooperative":
        return worst
    if kind == "zero_sum":
        return Outcome(-worst.reward / others, -worst.score / others, True)
    return Outcome(so_far.reward, so_far.score, False)


def _decided_results(game: Game) -> list[list[float]]:
    """Every seat's score in some random episodes that ended with any score but 0."""
    results, moves = [], 0
    for index in range(_MOST_EPISODES):
        task = game.with_task(seeds.derive("structure", "task", index), False)
        with contextlib.closing(task.start(seeds.derive("structure", index), False)) as episode:
            moves += sum(1 for _ in random_moves(game, episode, random.Random(index)))
            scores = [episode.outcome(seat).score for seat in range(game.seats)]
            if episode.to_move() is None and any(scores):
                results.append(scores)
        if len(results) == _ENOUGH_RESULTS or moves > _MOST_MOVES:
            break
    return results
