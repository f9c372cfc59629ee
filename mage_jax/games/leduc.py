"""Leduc poker: six cards, two rounds of betting and one shared card."""

import functools
import random

import pyspiel

from mage_jax.errors import UserError, unknown
from mage_jax.games.openspiel import opponents
from mage_jax.games.openspiel.base import SpielGame
from mage_jax.games.openspiel.opponents import SpielOpponent
from mage_jax.games.protocol import Opponent, View

# Suits decide nothing. Without them, OpenSpiel's information states are exactly our views.
_SPIEL = "leduc_poker(suit_isomorphism=True)"
_CARDS = ("Jack", "Queen", "King")
_ACTIONS = ("fold", "call", "raise")
_FOLD, _CALL, _RAISE = range(3)
_PAIR = 4  # The strength of a pair; a lone Jack, Queen or King has 1, 2 or 3.

_SCRIPTS = {
    "conservative": "3/3/4/3/0",
    "aggressive": "1/1/2/2/0",
    "intermediate": "3/2/3/2/0",
    "always_call": "5/1/5/1/0",
}


class Leduc(SpielGame):
    """Score and reward are both chips."""

    rules = (
        "Leduc poker. The deck has two Jacks, two Queens and two Kings. Each player antes 1 and "
        "holds one card. There are two rounds of betting, with a shared card dealt between them. "
        "Say call to check or to match a bet. Say raise to bet 2 more, or 4 in the second round; "
        "a round allows two raises. Say fold to give up when facing a bet. If nobody folds, a "
        "pair with the shared card wins, or else the higher card."
    )
    max_turns = 8  # The longest hand takes 4.
    exploitability = opponents.exploitability

    def __init__(self) -> None:
        super().__init__(pyspiel.load_game(_SPIEL), reward_scale=1.0)

    def spell(self, state: pyspiel.State, action: int) -> str:
        return _ACTIONS[action]

    def view(self, state: pyspiel.State, seat: int) -> View:
        situation = "" if state.is_terminal() else f"The pot is {state.pot()}."
        anchor = state.information_state_string(seat)
        return View(_events(state, seat), situation, self.actions(state, seat), anchor)

    def opponent(self, name: str) -> Opponent:
        family, _, argument = name.partition(":")
        if name in _SCRIPTS:
            return Thresholds(_SCRIPTS[name])
        if name == "equilibrium":
            return Equilibrium()
        if family == "thresholds":
            return Thresholds(argument)
        known = [*_SCRIPTS, "equilibrium", "random", "thresholds:3/2/4/3/0.1"]
        raise unknown("Leduc poker opponent", name, known)


def _events(state: pyspiel.State, seat: int) -> tuple[str, ...]:
    history = state.full_history()
    events = [f"You hold the {_CARDS[history[seat].action]}."]
    for step in history[2:]:
        if step.player < 0:
            events.append(f"The shared card is the {_CARDS[step.action]}.")
        else:
            events.append(f"{'You' if step.player == seat else 'They'} {_ACTIONS[step.action]}.")
    if state.is_terminal():
        if history[-1].action != _FOLD:
            events.append(f"They show the {_CARDS[history[1 - seat].action]}.")
        chips = state.player_return(seat)
        verb = "win" if chips > 0 else "lose"
        events.append(f"You {verb} {abs(chips):g}." if chips else "You split the pot.")
    return tuple(events)


class Thresholds(SpielOpponent):
    """Raises with a strong hand, calls with a fair one, and otherwise checks or folds.

    Attributes:
      raises: For each round, the least strength with which it raises.
      calls: For each round, the least strength with which it calls a bet.
      bluff: The probability that it plays a weaker hand, for one move, as one worth a raise.
    """

    def __init__(self, argument: str) -> None:
        """The opponent `thresholds:argument`."""
        *strengths, last = argument.split("/")
        try:
            raise_first, call_first, raise_second, call_second = map(int, strengths)
            self.bluff = float(last)
            valid = all(1 <= int(strength) <= 5 for strength in strengths) and 0 <= self.bluff <= 1
        except ValueError:
            valid = False
        if not valid:
            raise UserError(
                f"'thresholds:{argument}' needs four strengths from 1 to 5 and a probability of "
                "bluffing, as in 'thresholds:3/2/4/3/0.1'."
            )
        self.raises, self.calls = (raise_first, raise_second), (call_first, call_second)
        self.deterministic = self.bluff == 0

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        return self._play(state, bluffing=bool(self.bluff) and rng.random() < self.bluff)

    def odds(self, state: pyspiel.State) -> list[float]:
        honest, bluffed = self._play(state, bluffing=False), self._play(state, bluffing=True)
        return [
            (1 - self.bluff) * (action == honest) + self.bluff * (action == bluffed)
            for action in state.legal_actions()
        ]

    def _play(self, state: pyspiel.State, bluffing: bool) -> int:
        card, round_index = state.private_card(state.current_player()), state.round() - 1
        strength = _PAIR if card == state.public_card() else card + 1
        legal = state.legal_actions()
        if bluffing or strength >= self.raises[round_index]:
            return _RAISE if _RAISE in legal else _CALL
        return _FOLD if _FOLD in legal and strength < self.calls[round_index] else _CALL


class Equilibrium(SpielOpponent):
    """Samples the average policy of CFR+."""

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        probabilities = equilibrium_policy()[state.information_state_string()]
        return rng.choices(list(probabilities), list(probabilities.values()))[0]

    def odds(self, state: pyspiel.State) -> list[float]:
        probabilities = equilibrium_policy()[state.information_state_string()]
        return [probabilities[action] for action in state.legal_actions()]


@functools.cache
def equilibrium_policy() -> dict[str, dict[int, float]]:
    """Takes about a second, and can be exploited for under 0.003 chips."""
    solver = pyspiel.CFRPlusSolver(pyspiel.load_game(_SPIEL))
    return opponents.average_policy(solver, iterations=300)
