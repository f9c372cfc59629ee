"""Connect Four."""

import pyspiel

from mage_jax.errors import unknown
from mage_jax.games.openspiel.boards import BoardGame
from mage_jax.games.openspiel.opponents import FixedOrder, TreeSearch
from mage_jax.games.protocol import Opponent

_COLUMNS = "1234567"


class ConnectFour(BoardGame):
    """Score is +1, 0 or −1, and reward is ten times that."""

    rules = (
        "Connect Four, with 6 rows and 7 columns. You are X and they are O. Take turns to drop a "
        "piece into a column, where it falls to the lowest free cell. Four in a row, column or "
        "diagonal wins. A move is the number of a column, from 1 on the left to 7 on the right."
    )
    max_turns = 28  # A full board takes 21.

    def __init__(self) -> None:
        super().__init__(pyspiel.load_game("connect_four"), _COLUMNS)

    def opponent(self, name: str) -> Opponent:
        family, _, argument = name.partition(":")
        if family == "mcts":
            return TreeSearch.parse(argument)
        if family == "order":
            return FixedOrder.parse(argument, digits=_COLUMNS)
        raise unknown("Connect Four opponent", name, ["mcts:N", "order:4352617", "random"])
