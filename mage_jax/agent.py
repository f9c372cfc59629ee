"""A trained agent to call from your own code."""

import functools
import itertools
import os

from mage_jax import seeds
from mage_jax.errors import UserError
from mage_jax.games.protocol import Game, View
from mage_jax.rollout.contestants import AGENT
from mage_jax.rollout.models import SampledModel
from mage_jax.rollout.players import ModelPlayer
from mage_jax.rollout.records import Draws, MemoryState
from mage_jax.rollout.rehearsal import rehearse
from mage_jax.session.session import LocalRunner, Session, open_session

_REHEARSED_EPISODES = 8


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

    def act(self, view: View, memory: MemoryState = ()) -> str | None:
        """The action for `view`. In free text it may be illegal, or None if none was tagged."""
        if not (view.actions or self._session.prompter.replies.is_free or self._is_open):
            raise UserError("This view has no actions. Give act() the view of the seat to move.")
        return self._runner.finish(self._player(memory).act(view))

    def remember(self, view: View, memory: MemoryState = ()) -> MemoryState:
        """`memory`, and after it the finished episode in `view`: its `events` and a `note`.

        The note is the agent's reflection, or None if the run's memory has none.
        """
        player = self._player(memory)
        self._runner.finish(player.remember(view))
        return player.memory.state

    @functools.cached_property
    def _is_open(self) -> bool:
        """Whether a seat can be to move in this game with no action listed."""
        turns = rehearse(self.game, self._session.prompter, _REHEARSED_EPISODES)
        return any(turn.kind == "play" and not turn.view.actions for turn in turns)

    def _player(self, memory: MemoryState) -> ModelPlayer:
        settings, prompter, codec = (
            self._session.settings,
            self._session.prompter,
            self._session.codec,
        )
        return ModelPlayer(
            model=SampledModel(AGENT.name, codec, settings.rollout.prompt_tokens),
            memory=prompter.new_memory(memory),
            prompter=prompter,
            codec=codec,
            draws=Draws(seeds.derive(settings.seed, "agent", next(self._calls))),
        )


def load_agent(workdir: str | os.PathLike, step: int | None = None) -> Agent:
    """Loads a run's agent.

    Args:
      workdir: The run's folder or `gs://` URL.
      step: The checkpoint or snapshot to load, rather than the newest checkpoint.
    """
    return Agent(open_session(None, workdir), step)
