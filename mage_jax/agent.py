"""A trained agent to call from your own code."""

import itertools
import os

from mage_jax import seeds
from mage_jax.errors import UserError
from mage_jax.games.protocol import Episode, Game, Outcome, View
from mage_jax.rollout.players import ModelPlayer
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.records import AGENT, Memory
from mage_jax.runs.soloist import Soloist


class Agent:
    """Sees the prompts of training, and decodes as in evaluation. The caller holds its memory.

    Attributes:
      game: The game that it was trained on.
    """

    def __init__(self, soloist: Soloist) -> None:
        self.game: Game = soloist.experiment.game
        self._soloist = soloist
        self._calls = itertools.count()

    def act(self, view: View, memory: Memory = ()) -> str | None:
        """The action for `view`. In free text it may be illegal, or None if none was tagged."""
        if not view.actions and self._soloist.experiment.settings.rollout.constrained:
            raise UserError("This view has no actions. Give act() the view of the seat to move.")
        moment = _Moment(view)
        self._soloist.finish(self._player(memory).act(moment, 0))
        return moment.action

    def remember(self, view: View, memory: Memory = ()) -> Memory:
        """`memory`, and after it the finished episode in `view`: its `events` and a `note`.

        The note is the agent's reflection, or None if the run's memory mode has none.
        """
        player = self._player(memory)
        self._soloist.finish(player.remember(view))
        return player.memory

    def _player(self, memory: Memory) -> ModelPlayer:
        experiment = self._soloist.experiment
        rollout = experiment.settings.rollout
        seed = seeds.derive(experiment.settings.seed, "agent", next(self._calls))
        prompter = Prompter(self.game, rollout)
        return ModelPlayer(AGENT.name, seed, rollout, prompter, experiment.codec, tuple(memory))


def load_agent(workdir: str | os.PathLike, step: int | None = None) -> Agent:
    """The agent of the newest checkpoint in `workdir`, or of the checkpoint or snapshot `step`."""
    return Agent(Soloist(workdir, step=step))


class _Moment(Episode):
    """Shows one view and notes the action that it gets, since a player acts on an episode."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.action: str | None = None

    def to_move(self) -> int:
        return 0

    def view(self, seat: int) -> View:
        return self._view

    def play(self, action: str) -> None:
        self.action = action

    def outcome(self, seat: int) -> Outcome:
        return Outcome()
