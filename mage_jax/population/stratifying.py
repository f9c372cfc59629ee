"""Spreads a step's deals and draws evenly, so that fewer groups give as good a gradient."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.games.protocol import Game
from mage_jax.rollout.records import Matchup


def stratified(
    matchups: Sequence[Matchup], settings: Settings, game: Game, step: int, attempt: int
) -> list[Matchup]:
    """One game's `matchups` of a step, with each member's shift and each group's next deals.

    Each opponent, seat and `attempt` goes through the deals in an order of its own. A game that
    does not count its deals keeps its starts.
    """
    rollout, size = settings.rollout, settings.rollout.group_size
    starts = {each.group: each.starts for each in matchups}
    if game.deals:
        by_opponent = collections.defaultdict(list)
        for first in matchups[::size]:
            by_opponent[first.opponents_name].append(first)
        draws = rollout.episodes if rollout.redeal else 1
        lap = step // game.seats  # In one lap, each group takes every seat.
        for name, groups in by_opponent.items():
            for number, first in enumerate(groups, lap * len(groups)):
                order = seeds.derive(settings.seed, "deals", name, first.seat, attempt)
                deals = _deals(number, game.deals, draws, order)
                starts[first.group] = deals * (rollout.episodes // draws)
    return [
        replace(each, starts=starts[each.group], shift=index % size / size)
        for index, each in enumerate(matchups)
    ]


def _deals(number: int, deals: int, episodes: int, seed: int) -> tuple[int, ...]:
    """Entry `number` of an order that goes round all sequences of deals.

    Any deals^k neighbouring entries hold every sequence of the last k deals once. Each deal is a
    digit of `number`, turned by an amount that depends on the lower digits.
    """
    backwards = []
    for _ in range(episodes):
        number, digit = divmod(number, deals)
        backwards.append((seed + digit) % deals)
        seed = seeds.derive(seed, digit)
    return tuple(reversed(backwards))
