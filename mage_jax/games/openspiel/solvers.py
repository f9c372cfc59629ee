"""Equilibria and best responses, for OpenSpiel games small enough to walk."""

from collections.abc import Callable, Sequence

import pyspiel

from mage_jax.games.loading import RandomOpponent
from mage_jax.games.openspiel.base import SpielGame
from mage_jax.games.openspiel.opponents import SpielOpponent
from mage_jax.games.protocol import Opponent, View

Policy = Opponent | Callable[[Sequence[View]], Sequence[Sequence[float]]]


def average_policy(
    solver: pyspiel.CFRSolver | pyspiel.CFRPlusSolver, iterations: int
) -> dict[str, dict[int, float]]:
    """The probability of each action in each information state, after running `solver`."""
    for _ in range(iterations):
        solver.evaluate_and_update_policy()
    table = solver.tabular_average_policy().policy_table()
    return {information: dict(actions) for information, actions in table.items()}


def exploitability(game: SpielGame, policy: Policy) -> float | None:
    """The mean over seats of a best response's score against `policy`: half of NashConv."""
    decisions = _decisions(game.spiel)
    table = {}
    for (information, state), weights in zip(
        decisions.items(), _odds(game, policy, list(decisions.values())), strict=True
    ):
        if weights is None:
            return None
        # A model's float32 probabilities miss a sum of 1 by more than OpenSpiel allows.
        total = sum(map(float, weights))
        probabilities = [float(weight) / total for weight in weights]
        table[information] = list(zip(state.legal_actions(), probabilities, strict=True))
    return pyspiel.exploitability(game.spiel, table)


def _odds(
    game: SpielGame, policy: Policy, states: Sequence[pyspiel.State]
) -> Sequence[Sequence[float] | None]:
    if isinstance(policy, SpielOpponent):
        return [policy.odds(state) for state in states]
    if isinstance(policy, RandomOpponent):
        return [[1.0] * len(state.legal_actions()) for state in states]
    if isinstance(policy, Opponent):
        return [None] * len(states)
    return policy([game.view(state, state.current_player()) for state in states])


def _decisions(spiel: pyspiel.Game) -> dict[str, pyspiel.State]:
    """One state for each information state in which a seat can move."""
    decisions: dict[str, pyspiel.State] = {}
    states = [spiel.new_initial_state()]
    while states:
        state = states.pop()
        if state.is_player_node():
            decisions.setdefault(state.information_state_string(), state)
        states.extend(state.child(action) for action in state.legal_actions())
    return decisions
