"""Games in which two seats take turns to put marks on a board, such as Connect Four."""

from collections.abc import Sequence

import pyspiel

from mage_jax.errors import unknown
from mage_jax.games.openspiel.base import SpielGame
from mage_jax.games.openspiel.opponents import FixedOrder, TreeSearch
from mage_jax.games.protocol import Opponent, View

# Each seat sees its own marks as X, so that what is learned in one seat holds in the other. The
# spaces keep a tokenizer from merging neighbouring cells.
_MARKS = (
    str.maketrans({"x": "X ", "o": "O ", ".": "_ "}),
    str.maketrans({"x": "O ", "o": "X ", ".": "_ "}),
)
_RESULTS = {1: "You win.", 0: "It is a draw.", -1: "You lose."}
_CONNECT_FOUR_COLUMNS = "1234567"


class BoardGame(SpielGame):
    """A game without chance whose OpenSpiel state prints as rows of "x", "o" and "."."""

    deals = 1

    def __init__(self, spiel: pyspiel.Game, moves: Sequence[str]) -> None:
        """`moves[a]` spells action a."""
        super().__init__(spiel, reward_scale=10.0)
        self._moves = tuple(moves)
        self._sentences = [[f"{who} play {move}." for move in moves] for who in ("You", "They")]

    def spell(self, state: pyspiel.State, action: int) -> str:
        return self._moves[action]

    def view(self, state: pyspiel.State, seat: int) -> View:
        events = [
            self._sentences[(number + seat) % 2][action]
            for number, action in enumerate(state.history())
        ]
        if state.is_terminal():
            events.append(_RESULTS[state.player_return(seat)])
        board = str(state).translate(_MARKS[seat]).replace(" \n", "\n").rstrip()
        return View(tuple(events), board, self.actions(state, seat), board)


class ConnectFour(BoardGame):
    """Score is +1, 0 or −1, and reward is ten times that."""

    rules = (
        "Connect Four, with 6 rows and 7 columns. You are X and they are O. Take turns to drop a "
        "piece into a column, where it falls to the lowest free cell. Four in a row, column or "
        "diagonal wins. A move is the number of a column, from 1 on the left to 7 on the right."
    )
    max_turns = 28  # A full board takes 21.

    def __init__(self) -> None:
        super().__init__(pyspiel.load_game("connect_four"), _CONNECT_FOUR_COLUMNS)

    def opponent(self, name: str) -> Opponent:
        family, _, argument = name.partition(":")
        if family == "mcts":
            return TreeSearch(argument)
        if family == "order":
            return FixedOrder(argument, digits=_CONNECT_FOUR_COLUMNS)
        raise unknown("Connect Four opponent", name, ["mcts:N", "order:4352617", "random"])
