"""Tic-tac-toe."""

import random

import pyspiel

from mage_jax.errors import unknown
from mage_jax.games.openspiel.boards import BoardGame
from mage_jax.games.openspiel.opponents import FixedOrder, SpielOpponent, TreeSearch
from mage_jax.games.protocol import Opponent

PAPER_POOL = (
    "mcts:100=0.5",
    "order:402681357=0.0625",
    "order:026841357=0.0625",
    "order:135740268=0.0625",
    "order:048261357=0.0625",
    "order:246081357=0.0625",
    "order:862047531=0.0625",
    "random=0.125",
)


class TicTacToe(BoardGame):
    """Score is +1, 0 or −1, and reward is ten times that."""

    rules = (
        "Tic-tac-toe. You are X and they are O. Take turns to mark a free cell. "
        "Three in a row, column or diagonal wins. A move is row,column from 1 to 3, such as 1,3."
    )
    max_turns = 8

    def __init__(self) -> None:
        cells = [f"{row},{column}" for row in (1, 2, 3) for column in (1, 2, 3)]
        super().__init__(pyspiel.load_game("tic_tac_toe"), cells)

    def opponent(self, name: str) -> Opponent:
        family, _, argument = name.partition(":")
        if name == "perfect":
            return Perfect()
        if family == "mcts":
            return TreeSearch(argument)
        if family == "order":
            return FixedOrder(argument, digits="012345678")
        known = ["mcts:N", "order:402681357", "perfect", "random"]
        raise unknown("tic-tac-toe opponent", name, known)


class Perfect(SpielOpponent):
    """Minimax, choosing uniformly among the best moves."""

    def __init__(self) -> None:
        self._solved: dict[str, tuple[float, list[int]]] = {}

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        return rng.choice(self._solve(state)[1])

    def _solve(self, state: pyspiel.State) -> tuple[float, list[int]]:
        """The first seat's score under best play, and the moves that keep it."""
        if state.is_terminal():
            return state.player_return(0), []
        board = str(state)
        if board not in self._solved:
            scores = {move: self._solve(state.child(move))[0] for move in state.legal_actions()}
            best = (max if state.current_player() == 0 else min)(scores.values())
            self._solved[board] = best, [move for move in scores if scores[move] == best]
        return self._solved[board]
