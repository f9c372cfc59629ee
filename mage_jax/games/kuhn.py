"""Kuhn poker: three cards, one round of betting, and exact yardsticks."""

import abc
import functools
import itertools
from collections.abc import Sequence

import pyspiel

from mage_jax.games import kuhn_tables
from mage_jax.games.openspiel import opponents
from mage_jax.games.openspiel.base import SpielEpisode, SpielGame
from mage_jax.games.protocol import Opponent, View, Yardsticks
from mage_jax.games.registry import RandomOpponent

PAPER_POOL = ("conservative=0.3", "aggressive=0.3", "intermediate=0.4")

_CARDS = ("Jack", "Queen", "King")
_ACTIONS = ("pass", "bet")
_MOVE_EVENTS = {f"{mover} {action}." for mover in ("You", "They") for action in _ACTIONS}
# By whether the player faced a bet.
_VERBS = {
    (False, "pass"): "checked",
    (False, "bet"): "bet",
    (True, "pass"): "folded",
    (True, "bet"): "called",
}


class KuhnPoker(SpielGame):
    """Kuhn poker for the `seats` of a subclass, with one card more than that."""

    max_turns = 6

    def __init__(self) -> None:
        super().__init__(pyspiel.load_game("kuhn_poker", {"players": self.seats}), reward_scale=5.0)
        root = self.spiel.new_initial_state()
        deals = itertools.permutations(range(self.seats + 1), self.seats)
        self._dealt = [functools.reduce(pyspiel.State.child, cards, root) for cards in deals]
        self._views: dict[tuple[int, ...], View] = {}

    @abc.abstractmethod
    def _events(self, state: pyspiel.State, seat: int) -> tuple[str, ...]:
        """What `seat` has seen of the hand."""

    def start(self, seed: int, held_out: bool) -> SpielEpisode:
        return SpielEpisode(self, self._dealt[seed % len(self._dealt)].clone(), seed)

    def spell(self, state: pyspiel.State, action: int) -> str:
        return _ACTIONS[action]

    def view(self, state: pyspiel.State, seat: int) -> View:
        key = (seat, *state.history())
        if key not in self._views:
            events, anchor = self._events(state, seat), state.information_state_string(seat)
            self._views[key] = View(events, "", self.actions(state, seat), anchor)
        return self._views[key]


class Kuhn(KuhnPoker):
    """Score is chips, and reward is five times that."""

    rules = (
        "Kuhn poker. Each player antes 1 and holds one card: Jack, Queen or King. "
        "Say pass to check or fold. Say bet to bet 1 or call. "
        "If nobody folds, the higher card wins."
    )
    seats = 2
    deals = len(kuhn_tables.DEALS)
    exploitability = opponents.exploitability

    def opponent(self, name: str) -> Opponent:
        return kuhn_tables.named_table(name)

    def notes(self, view: View) -> dict[str, str]:
        """Only the sort `opponent`, which gives their first move, tells anything about them."""
        holding, *rest = view.events
        moves = [event.removesuffix(".").split() for event in rest if event in _MOVE_EVENTS]
        theirs = [
            _VERBS[at > 0 and moves[at - 1][1] == "bet", action]
            for at, (mover, action) in enumerate(moves)
            if mover == "They"
        ]
        return {
            "opponent": f"They {theirs[0] if theirs else 'never moved'}.",
            "card": holding.replace("You hold", "I held"),
            "seat": f"I moved {'second' if moves and moves[0][0] == 'They' else 'first'}.",
            "ante": "We each put in a chip.",
        }

    def yardsticks(
        self, pool: Sequence[tuple[Opponent, float]], episodes: int, redeal: bool
    ) -> Yardsticks | None:
        policies = []
        for opponent, _ in pool:
            if type(opponent) is kuhn_tables.Table:
                policies.append(opponent.probabilities)
            elif type(opponent) is RandomOpponent:
                policies.append((0.5,) * 12)
            else:
                return None
        if not policies:
            return None
        return kuhn_tables.yardsticks(policies, [weight for _, weight in pool], episodes, redeal)

    def _events(self, state: pyspiel.State, seat: int) -> tuple[str, ...]:
        cards, moves = state.history()[:2], state.history()[2:]
        events = [f"You hold the {_CARDS[cards[seat]]}."]
        for number, move in enumerate(moves):
            events.append(f"{'You' if number % 2 == seat else 'They'} {_ACTIONS[move]}.")
        if state.is_terminal():
            if moves[-1] == moves[-2]:  # Two passes, or a bet and a call: a showdown.
                events.append(f"They show the {_CARDS[cards[1 - seat]]}.")
            chips = state.player_return(seat)
            events.append(f"You {'win' if chips > 0 else 'lose'} {abs(chips):g}.")
        return tuple(events)
