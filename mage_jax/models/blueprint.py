"""Resolves `config.model` into a description of the starting model."""

import dataclasses
from collections.abc import Sequence

from mage_jax.games.protocol import Game
from mage_jax.models import hub, tiny
from mage_jax.models.architecture import KNOWN, Architecture
from mage_jax.rollout.chat import ChatFormat, Codec
from mage_jax.rollout.rehearsal import Scene, rehearse
from mage_jax.settings import ModelSettings, Settings

_REHEARSED_EPISODES = 256


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All of the starting model but its weights. A run stores it, so it never shifts under one.

    Attributes:
      revision: The commit of a model from the hub.
    """

    architecture: Architecture
    chat: ChatFormat
    revision: str | None = None


def starts_at_random(model: ModelSettings) -> bool:
    return model.source == "tiny" or model.random_weights


def make_blueprint(settings: Settings, game: Game) -> Blueprint:
    model = settings.model
    if not starts_at_random(model):
        folder = hub.fetch(model.source, hub.TEXT_FILES)
        architecture = hub.read_architecture(folder)
        revision = hub.revision_of(model.source, folder)
        thinking = model.thinking and not settings.rollout.constrained
        return Blueprint(architecture, hub.read_chat(folder, thinking), revision)
    scenes = rehearse(game, settings.rollout, _REHEARSED_EPISODES)
    chat = _chat_for(scenes, settings.rollout.note_words)
    if model.source == "tiny":
        return Blueprint(tiny.tiny_architecture(model.tiny, Codec(chat).size), chat)
    return Blueprint(architecture_of(model.source), chat)


def architecture_of(source: str) -> Architecture:
    """The architecture of a pretrained model, without a download if it is a known one."""
    return KNOWN.get(source) or hub.read_architecture(hub.fetch(source, ["config.json"]))


def _chat_for(scenes: Sequence[Scene], note_words: Sequence[str]) -> ChatFormat:
    actions = sorted({action for scene in scenes for action in scene.actions})
    lines = (block for scene in scenes for block in scene.wording.blocks())
    return tiny.tiny_chat(lines, [*note_words, *actions[:256]])
