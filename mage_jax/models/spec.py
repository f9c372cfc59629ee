"""Describes the starting model, apart from its weights."""

import dataclasses
from collections.abc import Iterable

from mage_jax.config.sections.model import ModelSettings
from mage_jax.models import hub, tiny
from mage_jax.models.architecture import KNOWN, Architecture
from mage_jax.models.chat_template import read_chat
from mage_jax.tokens.chat import ChatFormat, Codec

_TINY_VOCABULARY = 1024  # No tokenizer made for a game is much larger.


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All of the starting model but its weights. A run stores it, so it never shifts under one.

    Attributes:
      revision: The commit of a model from the hub.
    """

    architecture: Architecture
    chat: ChatFormat
    revision: str | None = None


def starts_at_random(model: ModelSettings) -> bool:
    return model.source == "tiny" or model.random_weights


def pretrained_spec(files: hub.ModelFiles, thinking: bool) -> ModelSpec:
    """The spec of a Hugging Face model, with its chat template in or out of thinking mode."""
    folder = files.text_folder
    return ModelSpec(hub.read_architecture(folder), read_chat(folder, thinking), files.revision)


def random_spec(model: ModelSettings, lines: Iterable[str], words: Iterable[str]) -> ModelSpec:
    """The spec of a model that starts at random.

    Args:
      lines: Text like that of its prompts, from which its tokenizer is made.
      words: What must each be a single token.
    """
    chat = tiny.tiny_chat(lines, words)
    return ModelSpec(architecture_of(model, Codec(chat).size), chat)


def architecture_of(model: ModelSettings, tiny_vocabulary: int = _TINY_VOCABULARY) -> Architecture:
    """The architecture that `model` names, without a download if it is a known one."""
    if model.source == "tiny":
        return tiny.tiny_architecture(model.tiny, tiny_vocabulary)
    if model.source in KNOWN:
        return KNOWN[model.source]
    return hub.read_architecture(hub.fetch(model.source, ["config.json"]))
