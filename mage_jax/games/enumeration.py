"""Exact yardsticks for any small game against deterministic scripts, by playing out every line.

The agent's belief is a weight on each `_Table`: who sits in the other seats, with what they
remember. An episode's best play follows by backward induction over what the agent has seen.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence

from mage_jax.games.protocol import AdaptiveOpponent, Game, Opponent, Yardsticks, ready

_MOST_WORK = 1_000_000  # Lines weighed for one seat, which takes a few seconds.
_PLAYOUT_WORK = 50  # Playing a line out costs about as much as weighing so many.
_STRIDE = 8  # The episodes that a total adds to one that is cached, so that recursion is shallow.


class _OutOfReach(Exception):
    """The answer would take too long."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Table:
    """The opponents between two episodes, going round from the seat after the agent's."""

    opponents: tuple[Opponent, ...]


@dataclasses.dataclass(frozen=True)
class _Line:
    """One way that an episode can go. `path` is what the agent saw and did in turn, and the end."""

    path: tuple[str, ...]
    score: float
    after: _Table


_Belief = tuple[tuple[_Table, float], ...]
_Weighted = list[tuple[_Line, float]]


def exact_yardsticks(
    game: Game, pool: Sequence[tuple[Opponent, float]], episodes: int, redeal: bool
) -> Yardsticks | None:
    """The yardsticks of a game with `deals`, leaving out any that is out of reach.

    Against opponents with a memory, the best policy without one may have to mix, and is left out.
    """
    if not (game.deals and (redeal or game.deals == 1) and all(s.deterministic for s, _ in pool)):
        return None
    solvers = [_Solver(game, seat, pool) for seat in range(game.seats)]

    def best(count: int, summed: bool) -> float | None:
        try:
            return statistics.fmean(each.value(each.prior, count, summed) for each in solvers)
        except (_OutOfReach, RecursionError):
            return None

    def series(counts: range, summed: bool) -> tuple[float, ...]:
        """The best score for each of `counts`, or nothing if one is out of reach."""
        scores = []
        for count in counts:
            if (score := best(count, summed)) is None:
                return ()
            scores.append(score)
        return tuple(scores)

    if (first := best(1, False)) is None:
        return None
    adapts = any(isinstance(script, AdaptiveOpponent) for script, _ in pool)
    best_possible = series(range(1, episodes + 1), False)
    totals = series(range(episodes, 0, -_STRIDE)[::-1], True)
    best_total = totals[-1] if totals else None
    return Yardsticks(() if adapts else (first,) * episodes, best_possible, best_total)


class _Solver:
    """The best play from one seat."""

    def __init__(self, game: Game, seat: int, pool: Sequence[tuple[Opponent, float]]) -> None:
        self._game, self._seat, self._work = game, seat, 0
        total = sum(weight for _, weight in pool)
        self.prior = tuple(
            (_Table(tuple(ready(s) for s, _ in each)), math.prod(w / total for _, w in each))
            for each in itertools.product(pool, repeat=game.seats - 1)
        )
        self.value = functools.cache(self._value)
        self._lines = functools.cache(self._all_lines)

    def _value(self, belief: _Belief, episodes: int, summed: bool) -> float:
        """The best expected score in the last of so many episodes, or `summed` over them all."""

        def at_end(lines: _Weighted) -> float:
            now = sum(line.score * weight for line, weight in lines)
            if episodes == 1:
                return now
            total = sum(weight for _, weight in lines)
            after: dict[_Table, float] = collections.defaultdict(float)
            for line, weight in lines:
                after[line.after] += weight / total
            rounded = tuple((table, round(weight, 12)) for table, weight in after.items())
            return now * summed + total * self.value(rounded, episodes - 1, summed and episodes > 2)

        deals = self._game.deals or 1
        lines = [(line, weight / deals) for table, weight in belief for line in self._lines(table)]
        self._spend(len(lines))
        return _best(lines, 0, at_end)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise _OutOfReach

    def _all_lines(self, table: _Table) -> list[_Line]:
        return [
            line for deal in range(self._game.deals or 1) for line in self._from(table, deal, ())
        ]

    def _from(self, table: _Table, deal: int, actions: tuple[str, ...]) -> Iterator[_Line]:
        """The lines in which the agent opens with `actions`."""
        self._spend(_PLAYOUT_WORK)
        game, seat, path = self._game, self._seat, []
        adapts = any(isinstance(each, AdaptiveOpponent) for each in table.opponents)
        after = copy.deepcopy(table) if adapts else table
        others = {(seat + n) % game.seats: each for n, each in enumerate(after.opponents, start=1)}
        with contextlib.closing(game.start(deal, True)) as episode:
            waiting = iter(actions)
            while (mover := episode.to_move()) is not None:
                if mover != seat:
                    episode.play(others[mover].act(episode, _UNUSED_RNG))
                    continue
                view = episode.view(seat)
                if (action := next(waiting, None)) is None:
                    for action in view.actions:
                        yield from self._from(table, deal, (*actions, action))
                    return
                path += [repr((view.events, view.situation)), action]
                episode.play(action)
            for place, opponent in others.items():
                if isinstance(opponent, AdaptiveOpponent):
                    opponent.remember(episode, place)
            yield _Line(
                (*path, repr(episode.view(seat).events)), episode.outcome(seat).score, after
            )


_UNUSED_RNG = random.Random(0)


def _best(lines: _Weighted, depth: int, at_end: Callable[[_Weighted], float]) -> float:
    """Sums over what the agent may see next, and takes the best of what it may then do."""
    value = 0.0
    for seen in _split(lines, depth):
        if len(seen[0][0].path) == depth + 1:
            value += at_end(seen)
        else:
            value += max(_best(chosen, depth + 2, at_end) for chosen in _split(seen, depth + 1))
    return value


def _split(lines: _Weighted, depth: int) -> list[_Weighted]:
    parts = collections.defaultdict(list)
    for line, weight in lines:
        parts[line.path[depth]].append((line, weight))
    return list(parts.values())
