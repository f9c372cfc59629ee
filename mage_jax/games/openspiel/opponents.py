"""Scripted opponents that can play any suitable OpenSpiel game."""

import abc
import random
from collections.abc import Sequence

import pyspiel

from mage_jax.errors import UserError
from mage_jax.games.openspiel.base import SpielEpisode
from mage_jax.games.protocol import Episode, Opponent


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

    def __init__(self, simulations: int) -> None:
        self.simulations = simulations

    @classmethod
    def parse(cls, argument: str) -> "TreeSearch":
        """The opponent `mcts:argument`."""
        # The first simulation only visits the root, which leaves no move to pick.
        if not argument.isdecimal() or not 2 <= int(argument) <= 1_000_000:
            raise UserError(
                f"'mcts:{argument}' needs from 2 to 1000000 simulations, as in 'mcts:100'."
            )
        return cls(int(argument))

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

    def __init__(self, order: Sequence[int]) -> None:
        self.order = tuple(order)

    @classmethod
    def parse(cls, argument: str, digits: str) -> "FixedOrder":
        """The opponent `order:argument`, where `digits[a]` stands for action a."""
        if sorted(argument) != sorted(digits):
            raise UserError(f"'order:{argument}' must hold each of the digits {digits} once.")
        return cls([digits.index(digit) for digit in argument])

    def choose(self, state: pyspiel.State, rng: random.Random) -> int:
        legal = state.legal_actions()
        return next(action for action in self.order if action in legal)
