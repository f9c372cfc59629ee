"""Kuhn poker's strategies as tables of betting probabilities, and the best scores against them.

Those scores come from dynamic programming. The agent keeps its seat and faces one hidden
hypothesis h: an opponent, and also a deal if the deal is replayed. A hand ends in an ending o,
which is all that the agent saw. With belief b, let P(o | b) = Σ_h b(h) L(o, h), where L counts the
chance of the deal and of the opponent's moves. The best score k hands from now is

    V_0(b) = max Σ_o P(o | b) payoff(o)
    V_k(b) = max Σ_o P(o | b) V_{k−1}(b updated by o)

where the sum is over the endings that the agent's own moves allow, and the maximum over those
moves. Beliefs are expanded a hand at a time, and equal ones are merged, whatever their hand. Each
V_k then takes one pass over the beliefs.
"""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Sequence

import numpy as np
import pyspiel

from mage_jax import seeds
from mage_jax.errors import UserError, unknown
from mage_jax.games.openspiel.opponents import SpielOpponent, average_policy
from mage_jax.games.protocol import Yardsticks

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

# The betting of each finished hand, and the chips that change hands.
_STAKES = {"pp": 1, "pbp": 1, "pbb": 2, "bp": 1, "bb": 2}

# Limits on the beliefs that are updated, on the numbers in them, and on those updates times the
# hands: each a second or so of work.
_MAX_UPDATES = 500_000
_MAX_NUMBERS = 30_000_000
_MAX_BACKUPS = 200_000_000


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


def named_table(name: str) -> Table:
    """The opponent called `name`."""
    family, _, argument = name.partition(":")
    if name in _SCRIPTS:
        return Table(_SCRIPTS[name])
    if name == "equilibrium":
        return Table(_equilibrium_table())
    if family == "table":
        return Table(_written_table(argument))
    if family == "sampled":
        return Table(_sampled_table(argument))
    known = [*_SCRIPTS, "equilibrium", "random", "sampled:N", "table:p1/…/p12"]
    raise unknown("Kuhn poker opponent", name, known)


@functools.cache
def _equilibrium_table() -> tuple[float, ...]:
    policy = average_policy(pyspiel.CFRSolver(pyspiel.load_game("kuhn_poker")), iterations=1000)
    return tuple(policy[information][1] for information in _INFORMATION_STATES)


def _written_table(argument: str) -> list[float]:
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


def _sampled_table(argument: str) -> list[float]:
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


@dataclasses.dataclass(frozen=True)
class _Ending:
    """A finished hand as the agent saw it. `shown` is None after a fold."""

    card: int
    betting: str
    shown: int | None


def yardsticks(
    tables: Sequence[Sequence[float]], weights: Sequence[float], episodes: int, redeal: bool
) -> Yardsticks:
    """Averaged over seats. `best_possible` is empty if there are too many beliefs to follow."""
    prior = np.asarray(weights, float) / sum(weights)
    first, second = (
        _best_scores(seat, np.asarray(tables, float), prior, episodes, redeal) for seat in (0, 1)
    )
    best = tuple((a + b) / 2 for a, b in zip(first, second, strict=False))
    return Yardsticks((best[0],) * episodes, best if len(best) == episodes else ())


def _best_scores(
    seat: int, tables: np.ndarray, prior: np.ndarray, episodes: int, redeal: bool
) -> list[float]:
    """V_k(prior) for each k below `episodes`, or for k = 0 alone if the limits forbid that."""
    by_ending = _likelihoods(seat, tables)
    endings = list(by_ending)
    likelihood = np.stack(list(by_ending.values()))  # [ending, opponent, deal]
    if redeal:
        likelihood = likelihood.mean(axis=2)
    else:
        likelihood = likelihood.reshape(len(endings), -1)
        prior = prior.repeat(len(DEALS)) / len(DEALS)
    payoffs = np.array([_payoff(seat, ending) for ending in endings])

    chances, successors, within = _reachable(prior, likelihood, episodes - 1)
    values = _play_best(seat, endings, chances * payoffs)
    scores = [float(values[0])]
    for count in reversed(within):
        values = _play_best(seat, endings, chances[:count] * values[successors[:count]])
        scores.append(float(values[0]))
    return scores


def _reachable(
    prior: np.ndarray, likelihood: np.ndarray, hands: int
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The beliefs that `hands` hands can lead to, numbered as they are met; or else just `prior`.

    Returns:
      The chances [belief, ending], the belief that follows each, and for each n below `hands`,
      how many beliefs can be reached within n hands.
    """
    most_updates = min(_MAX_UPDATES, _MAX_NUMBERS / len(prior), _MAX_BACKUPS / max(hands, 1))
    numbers = {prior.round(13).tobytes(): 0}
    newest = prior[None]
    chances, successors = [newest @ likelihood.T], [np.zeros((0, len(likelihood)), int)]
    within = []
    for _ in range(hands):
        if len(numbers) * len(likelihood) > most_updates:
            return chances[0], successors[0], []
        within.append(len(numbers))
        if len(newest):
            newest, following = _update_beliefs(newest, likelihood, chances[-1], numbers)
            chances.append(newest @ likelihood.T)
            successors.append(following)
    return np.concatenate(chances), np.concatenate(successors), within


def _likelihoods(seat: int, tables: np.ndarray) -> dict[_Ending, np.ndarray]:
    """The chance that the opponent plays its part in each ending, as [opponent, deal]."""
    likelihoods: dict[_Ending, np.ndarray] = {}
    for deal, cards in enumerate(DEALS):
        mine, theirs = cards[seat], cards[1 - seat]
        for betting in _STAKES:
            chance = np.ones(len(tables))
            for move in range(1 - seat, len(betting), 2):
                bets = tables[:, position(betting[:move], theirs)]
                chance = chance * (bets if betting[move] == "b" else 1 - bets)
            ending = _Ending(mine, betting, None if betting.endswith("bp") else theirs)
            likelihoods.setdefault(ending, np.zeros((len(tables), len(DEALS))))[:, deal] = chance
    return likelihoods


def _payoff(seat: int, ending: _Ending) -> int:
    if ending.shown is None:
        won = (len(ending.betting) - 1) % 2 != seat  # Whoever moved last folded.
    else:
        won = ending.card > ending.shown
    return _STAKES[ending.betting] * (1 if won else -1)


def _play_best(seat: int, endings: Sequence[_Ending], gains: np.ndarray) -> np.ndarray:
    """The largest total of `gains` [belief, ending] that the agent's moves can select."""

    def value(card: int, betting: str) -> np.ndarray:
        if betting not in SITUATIONS:
            here = [(ending.card, ending.betting) == (card, betting) for ending in endings]
            return gains[:, here].sum(axis=1)
        passes, bets = value(card, betting + "p"), value(card, betting + "b")
        return np.maximum(passes, bets) if len(betting) % 2 == seat else passes + bets

    return np.sum([value(card, "") for card in range(3)], axis=0)


def _update_beliefs(
    beliefs: np.ndarray, likelihood: np.ndarray, chances: np.ndarray, numbers: dict[bytes, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The beliefs that one more hand adds to `numbers`, and which follows each [belief, ending]."""
    known = len(numbers)
    distinct: list[np.ndarray] = []
    successors = np.zeros(chances.shape, int)  # An impossible ending has no weight in any sum.
    for ending, ending_likelihood in enumerate(likelihood):
        (possible,) = np.nonzero(chances[:, ending])
        posteriors = beliefs[possible] * ending_likelihood / chances[possible, ending, None]
        for row, posterior, rounded in zip(possible, posteriors, posteriors.round(13), strict=True):
            number = successors[row, ending] = numbers.setdefault(rounded.tobytes(), len(numbers))
            if number == known + len(distinct):
                distinct.append(posterior.copy())
    return np.reshape(distinct, (-1, beliefs.shape[1])), successors
