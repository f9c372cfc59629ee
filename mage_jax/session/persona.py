"""A run's agent away from its games: the wording and the memory that it was trained with."""

import dataclasses
import functools
from typing import NamedTuple

from mage_jax.config import mixture
from mage_jax.config.settings import Settings
from mage_jax.config.validation import freeze
from mage_jax.games.protocol import Game, View, with_feedback
from mage_jax.games.registry import load_game
from mage_jax.models.hub import read_json
from mage_jax.rollout.contestants import AGENT, Contestant, parse_player
from mage_jax.rollout.models import model_of
from mage_jax.rollout.players import ModelPlayer
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.records import Draws, MemoryState
from mage_jax.session import consent, fingerprints
from mage_jax.session.session import Session


class _Rules(NamedTuple):
    """What a run recorded of its game. With the wording spelt out, its seats no longer matter."""

    rules: str
    seats: int = 1


class Persona:
    """Makes the very players that training does, for `load_agent` and `serve`.

    Args:
      agent: Whose weights write the memory, and act unless the run has a `rollout.player`.
    """

    def __init__(self, session: Session, trust_code: bool, agent: Contestant = AGENT) -> None:
        self._session, self._trust_code, self._agent = session, trust_code, agent
        self.prompter = self._recorded_prompter()

    @functools.cached_property
    def game(self) -> Game:
        """The main game, which nothing else here needs."""
        settings = mixture.only(self._session.settings, mixture.MAIN)
        self._check_consent(settings, "games")
        return load_game(settings.game.name, settings.game.options)

    def player(self, memory: MemoryState, seed: int) -> ModelPlayer:
        prompter, codec, settings = self.prompter, self._session.codec, self._session.settings
        actor = parse_player(settings.rollout.player)
        return ModelPlayer(
            model=model_of(self._agent, settings.api, codec, prompter.limit, must_finish=False),
            actor=model_of(actor, settings.api, codec, prompter.limit, False) if actor else None,
            memory=prompter.new_memory(memory),
            prompter=prompter,
            codec=codec,
            draws=Draws(seed),
        )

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


async def take_feedback(player: ModelPlayer, events: tuple[str, ...], feedback: str) -> MemoryState:
    """The player's memory once it has taken in a chat's `events`, and the `feedback` on them."""
    player.may_cut = True
    await player.remember(with_feedback(View(events, "", (), ""), feedback))
    return player.memory.save()
