"""Kuhn poker's opponents. Every strategy is a table of twelve betting probabilities."""

import functools
import itertools
import math
import random
from collections.abc import Sequence

import pyspiel

from mage_jax import seeds
from mage_jax.errors import UserError, unknown
from mage_jax.games.openspiel.opponents import SpielOpponent
from mage_jax.games.openspiel.solvers import average_policy

# The cards of the two seats: 0 is the Jack, 1 the Queen, 2 the King.
DEALS = tuple(itertools.permutations(range(3), 2))

# The betting so far, with "p" for pass and "b" for bet. A table has a Jack, a Queen and a King
# entry for each: opening, after a pass, facing an opening bet, facing a bet after passing.
SITUATIONS = ("", "p", "b", "pb")

_SCRIPTS = {
    "conservative": (0, 0, 1) * 4,
    "aggressive": (1, 1, 1) * 2 + (0, 1, 1) * 2,
    "intermediate": (0, 1, 1) * 2 + (0, 0, 1) * 2,
    "always_bet": (1, 1, 1) * 4,
}
_TASTE, _PER_CARD = 8, 3  # How far each moves the log-odds of a sampled table.
_INFORMATION_STATES = [f"{card}{betting}" for betting in SITUATIONS for card in range(3)]


def position(betting: str, card: int) -> int:
    """Where a table keeps the entry for `card` after `betting`."""
    return 3 * SITUATIONS.index(betting) + card


class Table(SpielOpponent):
    """Bets or calls with the probability that its table gives."""

    def __init__(self, probabilities: Sequence[float]) -> None:
        self.probabilities = tuple(probabilities)
        self.deterministic = set(probabilities) <= {0, 1}
        self._bets = dict(zip(_INFORMATION_STATES, probabilities, strict=True))

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        bets = self._bets[state.information_state_string()]
        return int(bets if bets in (0, 1) else rng.random() < bets)

    def odds(self, state: pyspiel.State) -> list[float]:
        bets = self._bets[state.information_state_string()]
        return [1 - bets, bets]


def named(name: str) -> Table:
    """The opponent called `name`."""
    family, _, argument = name.partition(":")
    if name in _SCRIPTS:
        return Table(_SCRIPTS[name])
    if name == "equilibrium":
        return Table(_equilibrium())
    if family == "table":
        return Table(_written(argument))
    if family == "sampled":
        return Table(_sampled(argument))
    known = [*_SCRIPTS, "equilibrium", "random", "sampled:N", "table:p1/…/p12"]
    raise unknown("Kuhn poker opponent", name, known)


@functools.cache
def _equilibrium() -> tuple[float, ...]:
    policy = average_policy(pyspiel.CFRSolver(pyspiel.load_game("kuhn_poker")), iterations=1000)
    return tuple(policy[information][1] for information in _INFORMATION_STATES)


def _written(argument: str) -> list[float]:
    try:
        probabilities = [float(part) for part in argument.split("/")]
    except ValueError:
        probabilities = []
    if len(probabilities) != 12 or not all(0 <= value <= 1 for value in probabilities):
        raise UserError(
            f"'table:{argument}' needs 12 probabilities from 0 to 1, as in "
            "'table:0.2/0/1/0.3/0/1/0/0.3/1/0/0.5/1'."
        )
    return probabilities


def _sampled(argument: str) -> list[float]:
    """A player with a taste for betting and one for calling, who likes a higher card better."""
    if not argument.isdecimal():
        raise UserError(f"'sampled:{argument}' needs a whole number, as in 'sampled:7'.")
    seed = seeds.derive("kuhn table", int(argument))
    betting, calling, *quirks = (2 * seeds.uniform(seed, index) - 1 for index in range(14))
    log_odds = (
        _TASTE * taste + _PER_CARD * card
        for taste in (betting, betting, calling, calling)
        for card in (-1, 0, 1)
    )
    return [1 / (1 + math.exp(-odds - quirk)) for odds, quirk in zip(log_odds, quirks, strict=True)]
