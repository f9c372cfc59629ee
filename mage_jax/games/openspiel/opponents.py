"""Scripts for any suitable OpenSpiel game, and solvers for those that are small enough to walk."""

import abc
import random
from collections.abc import Callable, Sequence

import pyspiel

from mage_jax.errors import UserError
from mage_jax.games.openspiel.base import SpielEpisode, SpielGame
from mage_jax.games.protocol import Episode, Opponent, View
from mage_jax.games.registry import RandomOpponent

Policy = Opponent | Callable[[Sequence[View]], Sequence[Sequence[float]]]


class SpielOpponent(Opponent):
    """An opponent that thinks in OpenSpiel's states and action numbers."""

    @abc.abstractmethod
    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        """A legal action for the seat to move."""

    def odds(self, state: pyspiel.State) -> list[float] | None:
        """The probability of each legal action, or None if it can only be sampled."""
        return None

    def act(self, episode: Episode, rng: random.Random) -> str:
        assert isinstance(episode, SpielEpisode)
        return episode.game.spell(episode.state, self.choose(episode.state, rng))


class TreeSearch(SpielOpponent):
    """Monte Carlo tree search: UCT constant 1.4, one random rollout a leaf, solver on.

    It searches the true state, so it is fair only in games of perfect information.
    """

    def __init__(self, argument: str) -> None:
        """The opponent `mcts:argument`."""
        # The first simulation only visits the root, which leaves no move to pick.
        if not argument.isdecimal() or not 2 <= int(argument) <= 1_000_000:
            raise UserError(
                f"'mcts:{argument}' needs from 2 to 1000000 simulations, as in 'mcts:100'."
            )
        self.simulations = int(argument)

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        # A bot carries its random stream from move to move, so each move gets a new one.
        bot = pyspiel.MCTSBot(
            game=state.get_game(),
            evaluator=pyspiel.RandomRolloutEvaluator(n_rollouts=1, seed=rng.getrandbits(31)),
            uct_c=1.4,
            max_simulations=self.simulations,
            max_memory_mb=1000,
            solve=True,
            seed=rng.getrandbits(31),
            verbose=False,
        )
        return bot.step(state)


class FixedOrder(SpielOpponent):
    """Takes the first legal action of a fixed list."""

    deterministic = True

    def __init__(self, argument: str, digits: str) -> None:
        """The opponent `order:argument`, where `digits[a]` stands for action a."""
        if sorted(argument) != sorted(digits):
            raise UserError(f"'order:{argument}' must hold each of the digits {digits} once.")
        self.order = tuple(digits.index(digit) for digit in argument)

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        legal = state.legal_actions()
        return next(action for action in self.order if action in legal)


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
