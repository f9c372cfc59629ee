"""Describes the starting model, apart from its weights."""

import dataclasses
import json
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
      revision: The commit of a source on the hub, or the step of one that is an earlier run.
      base_revision: For an adapter, the commit of its base model on the hub.
    """

    architecture: Architecture
    chat: ChatFormat
    revision: str | None = None
    base_revision: str | None = None


def starts_at_random(model: ModelSettings) -> bool:
    return model.source == "tiny" or model.random_weights


def pretrained_spec(files: hub.ModelFiles, thinking: bool) -> ModelSpec:
    """The spec of a Hugging Face model, with its chat template in or out of thinking mode."""
    architecture = hub.read_architecture(files.text_folder)
    chat = _within_vocabulary(read_chat(files.text_folder, thinking), architecture.vocabulary)
    base_revision = files.base.revision if files.is_adapter else None
    return ModelSpec(architecture, chat, files.revision, base_revision)


def _within_vocabulary(chat: ChatFormat, vocabulary: int) -> ChatFormat:
    """Drops the added tokens that the model has no embedding for, unless a chat needs them.

    The tokenizer of Gemma 3 has a token for images even in the sizes that see none.
    """
    tokenizer = json.loads(chat.tokenizer)
    kept = [
        token
        for token in tokenizer["added_tokens"]
        if token["id"] < vocabulary
        or token["id"] in chat.stop_tokens
        or token["content"] in chat.template_text
    ]
    if kept == tokenizer["added_tokens"]:
        return chat
    return dataclasses.replace(chat, tokenizer=json.dumps(tokenizer | {"added_tokens": kept}))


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
    if model.source in KNOWN and not model.revision:
        return KNOWN[model.source]
    files = hub.ModelFiles(model.source, model.revision or None)
    return hub.read_architecture(files.base.text_folder)
