"""A trained agent to call from your own code."""

import functools
import itertools
import os

from mage_jax import seeds
from mage_jax.errors import UserError
from mage_jax.games.protocol import Episode, Game, Outcome, View
from mage_jax.rollout.contestants import AGENT
from mage_jax.rollout.players import ModelPlayer
from mage_jax.rollout.records import Memory
from mage_jax.rollout.rehearsal import probe_game
from mage_jax.session.session import LocalRunner, Session, open_session

_PROBED_EPISODES = 8


class Agent:
    """Sees the prompts of training, and decodes as in evaluation. The caller holds its memory.

    Attributes:
      game: The game that it was trained on; with a mixture, the main one.
    """

    def __init__(self, session: Session, step: int | None) -> None:
        self.game: Game = session.game
        self._session = session
        self._runner = LocalRunner(session, step)
        self._calls = itertools.count()

    def act(self, view: View, memory: Memory = ()) -> str | None:
        """The action for `view`. In free text it may be illegal, or None if none was tagged."""
        if not view.actions and self._session.settings.rollout.constrained and not self._is_open:
            raise UserError("This view has no actions. Give act() the view of the seat to move.")
        episode = _SingleView(view)
        self._runner.finish(self._player(memory).act(episode, 0))
        return episode.action

    def remember(self, view: View, memory: Memory = ()) -> Memory:
        """`memory`, and after it the finished episode in `view`: its `events` and a `note`.

        The note is the agent's reflection, or None if the run's memory mode has none.
        """
        player = self._player(memory)
        self._runner.finish(player.remember(view))
        return player.memory

    @functools.cached_property
    def _is_open(self) -> bool:
        """Whether a seat can be to move in this game with no action listed."""
        settings = self._session.settings
        probed = probe_game(self.game, settings.rollout, settings.prompts, _PROBED_EPISODES)
        return any(turn.kind == "play" and not turn.view.actions for turn in probed)

    def _player(self, memory: Memory) -> ModelPlayer:
        session = self._session
        seed = seeds.derive(session.settings.seed, "agent", next(self._calls))
        return ModelPlayer(AGENT.name, seed, session.prompter, session.replies, tuple(memory))


def load_agent(workdir: str | os.PathLike, step: int | None = None) -> Agent:
    """Loads a run's agent.

    Args:
      workdir: The run's folder or `gs://` URL.
      step: The checkpoint or snapshot to load, rather than the newest checkpoint.
    """
    return Agent(open_session(None, workdir), step)


class _SingleView(Episode):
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
