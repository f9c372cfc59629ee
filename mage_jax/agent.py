"""A trained agent to call from your own code."""

import dataclasses
import functools
import itertools
import os
from typing import NamedTuple

from mage_jax import seeds
from mage_jax.config import mixture
from mage_jax.config.settings import Settings
from mage_jax.config.validation import freeze
from mage_jax.errors import UserError
from mage_jax.games.protocol import Game, View
from mage_jax.games.registry import load_game
from mage_jax.models.hub import read_json
from mage_jax.rollout.contestants import AGENT, parse_player
from mage_jax.rollout.models import model_of
from mage_jax.rollout.players import ModelPlayer
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.records import Draws, MemoryState
from mage_jax.rollout.rehearsal import rehearse
from mage_jax.session import consent, fingerprints
from mage_jax.session.session import LocalRunner, Session, open_session

_REHEARSED_EPISODES = 8


class _Rules(NamedTuple):
    """What a run recorded of its game. With the wording spelt out, its seats no longer matter."""

    rules: str
    seats: int = 1


class Agent:
    """Sees the prompts of training, and decodes as in evaluation. The caller holds its memory.

    It needs no opponent and no data, and loads its game only if you ask for that.
    """

    def __init__(self, session: Session, step: int | None, trust_code: bool) -> None:
        self._session, self._trust_code = session, trust_code
        self._prompter = self._recorded_prompter()
        self._runner = LocalRunner(session, step)
        self._calls = itertools.count()

    @functools.cached_property
    def game(self) -> Game:
        """The game that it was trained on; with a mixture, the main one."""
        settings = mixture.only(self._session.settings, mixture.MAIN)
        self._check_consent(settings, "games")
        return load_game(settings.game.name, settings.game.options)

    def act(self, view: View, memory: MemoryState = ()) -> str | None:
        """The action for `view`. In free text it may be illegal, or None if none was tagged."""
        if not (view.actions or self._prompter.replies.is_free or self._is_open):
            raise UserError("This view has no actions. Give act() the view of the seat to move.")
        return self._runner.finish(self._player(memory).act(view))

    def remember(self, view: View, memory: MemoryState = ()) -> MemoryState:
        """`memory` once it has taken in the finished episode in `view`. JSON can hold it."""
        player = self._player(memory)
        self._runner.finish(player.remember(view))
        return player.memory.save()

    @functools.cached_property
    def _is_open(self) -> bool:
        """Whether a seat can be to move with no action listed, unless the game is not to hand."""
        try:
            game = self.game
        except (UserError, OSError):
            return True
        turns = rehearse(game, self._prompter, _REHEARSED_EPISODES)
        return any(turn.kind == "play" and not turn.view.actions for turn in turns)

    def _recorded_prompter(self) -> Prompter:
        session, workdir = self._session, self._session.workdir
        assert workdir
        settings = session.settings.with_prompt_tokens(session.sizes.longest_prompt)
        self._check_consent(settings, "prompts")
        if consent.named_code(settings, ["prompts"]):
            fingerprints.list_changes(workdir)
        if not workdir.prompts.exists():  # The earliest runs of format 1 recorded no wording.
            return Prompter(self.game, settings)
        recorded = read_json(workdir.prompts)
        wording = freeze({"prompts": recorded["templates"]}).prompts
        wording = dataclasses.replace(wording, builder=settings.prompts.builder)
        return Prompter(_Rules(recorded["rules"]), dataclasses.replace(settings, prompts=wording))

    def _check_consent(self, settings: Settings, part: consent.Part) -> None:
        if not self._trust_code:
            consent.check(consent.named_code(settings, [part]))

    def _player(self, memory: MemoryState) -> ModelPlayer:
        prompter, codec, settings = self._prompter, self._session.codec, self._session.settings
        actor = parse_player(settings.rollout.player)
        return ModelPlayer(
            model=model_of(AGENT, settings.api, codec, prompter.limit),
            actor=model_of(actor, settings.api, codec, prompter.limit) if actor else None,
            memory=prompter.new_memory(memory),
            prompter=prompter,
            codec=codec,
            draws=Draws(seeds.derive(settings.seed, "agent", next(self._calls))),
        )


def load_agent(
    workdir: str | os.PathLike, step: int | None = None, *, trust_code: bool = False
) -> Agent:
    """Loads a run's agent.

    Args:
      workdir: The run's folder or `gs://` URL.
      step: The checkpoint or snapshot to load, rather than the newest checkpoint.
      trust_code: Whether to run code that the run names, and that you never have.
    """
    return Agent(open_session(None, workdir, "serve"), step, trust_code)
