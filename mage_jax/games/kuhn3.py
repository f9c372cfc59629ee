"""Kuhn poker for three, with four cards."""

import math
import random

import pyspiel

from mage_jax.errors import unknown
from mage_jax.games.enumeration import exact_yardsticks
from mage_jax.games.kuhn import KuhnPoker
from mage_jax.games.openspiel.opponents import SpielOpponent
from mage_jax.games.protocol import Opponent

_CARDS = ("Jack", "Queen", "King", "Ace")
_NAMES = ("You", "Left", "Right")  # By how many seats after the viewer's.
# The lowest card with which each script bets first, and the lowest with which it calls.
_NEVER = len(_CARDS)
_SCRIPTS = {
    "caller": (_NEVER, 0),
    "folder": (_NEVER, _NEVER),
    "bluffer": (0, _NEVER),
    "maniac": (0, 0),
    "solid": (2, 2),
    "timid": (3, 3),
}


class ThreeSeatKuhn(KuhnPoker):
    """Score is chips, and reward is five times that."""

    rules = (
        "Kuhn poker for three, against Left and Right. Each antes 1 and holds one card: Jack, "
        "Queen, King or Ace. Say pass to check or fold. Say bet to bet 1 or call. "
        "The highest card that has not folded wins."
    )
    seats = 3
    deals = math.perm(len(_CARDS), seats)
    yardsticks = exact_yardsticks

    def opponent(self, name: str) -> Opponent:
        if name not in _SCRIPTS:
            raise unknown("opponent", name, [*_SCRIPTS, "random"])
        return Thresholds(*_SCRIPTS[name])

    def _events(self, state: pyspiel.State, seat: int) -> tuple[str, ...]:
        cards, moves = state.history()[:3], state.history()[3:]
        events, folded = [f"You hold the {_CARDS[cards[seat]]}."], set()
        for number, move in enumerate(moves):
            mover, facing_bet = number % 3, any(moves[:number])
            verb = (("check", "bet"), ("fold", "call"))[facing_bet][move]
            events.append(f"{_NAMES[(mover - seat) % 3]} {verb}{'' if mover == seat else 's'}.")
            if verb == "fold":
                folded.add(mover)
        if state.is_terminal():
            for place in (1, 2) if len(folded) < 2 else ():
                if (other := (seat + place) % 3) not in folded:
                    events.append(f"{_NAMES[place]} shows the {_CARDS[cards[other]]}.")
            chips = state.player_return(seat)
            events.append(f"You {'win' if chips > 0 else 'lose'} {abs(chips):g}.")
        return tuple(events)


class Thresholds(SpielOpponent):
    """Bets with any card from `bets` up, and calls with any from `calls` up."""

    deterministic = True

    def __init__(self, bets: int, calls: int) -> None:
        self.bets, self.calls = bets, calls

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        history = state.history()
        lowest = self.calls if any(history[3:]) else self.bets
        return int(history[state.current_player()] >= lowest)
