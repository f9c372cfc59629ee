"""The starting model apart from its weights: a pretrained one's, or the tiny model's."""

import collections
import dataclasses
import json
import re
import string
from collections.abc import Iterable

import tokenizers

from mage_jax.config.settings import ModelSettings, TinySettings
from mage_jax.errors import UserError
from mage_jax.models import hub
from mage_jax.models.architecture import KNOWN, Architecture
from mage_jax.models.tokenizer_files import read_chat
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.template import ChatFormat

_TINY_VOCABULARY = 1024  # No tokenizer made for a game is much larger.
_PHRASE = re.compile(r"[^\n.:;?!]*[.:;?!]+[ \n]?|[^\n.:;?!]*\n")
_WORD = re.compile(r"\w\w+ ?|[^\s][ \n]")
_MOST_PHRASES, _MOST_WORDS = 512, 256
_STOP, _REPLY, _UNKNOWN = "<|end|>", "<|reply|>", "\ufffd"
_TEMPLATE = """\
{%- if tools %}{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
  {%- if message['role'] == 'user' %}{{ message['content'] }}
  {%- elif message['role'] == 'assistant' %}<|reply|>{{ message['content'] }}
    {%- for call in message.get('tool_calls', []) %}{{ call['function'] | tojson }}
    {%- endfor %}<|end|>
  {%- else %}{{ message['content'] }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|reply|>{% endif %}"""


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
        or chat.mentions(token["content"])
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
    chat = tiny_chat(lines, words)
    return ModelSpec(architecture_of(model, Codec(chat).size), chat)


def architecture_of(model: ModelSettings, tiny_vocabulary: int = _TINY_VOCABULARY) -> Architecture:
    """The architecture that `model` names, without a download if it is a known one."""
    if model.source == "tiny":
        return tiny_architecture(model.tiny, tiny_vocabulary)
    if model.source in KNOWN and not model.revision:
        return KNOWN[model.source]
    files = hub.ModelFiles(model.source, model.revision or None)
    return hub.read_architecture(files.base.text_folder)


def tiny_architecture(tiny: TinySettings, vocabulary: int) -> Architecture:
    if tiny.width % (2 * tiny.heads):
        raise UserError("model.tiny.width must be a multiple of twice model.tiny.heads.")
    return Architecture(
        family="qwen3",
        vocabulary=-(-vocabulary // 32) * 32,
        layers=tiny.layers,
        width=tiny.width,
        mlp_width=2 * tiny.width,
        heads=tiny.heads,
        kv_heads=tiny.heads,
        head_size=tiny.width // tiny.heads,
        max_positions=2**21,
        tied_embeddings=False,
        rope_theta=1e3,
    )


def tiny_chat(lines: Iterable[str], words: Iterable[str]) -> ChatFormat:
    """A tokenizer for prompts like `lines`, in which each of `words` is a token.

    Each frequent phrase is one token too, so that the tiny model reads the same English as a
    pretrained one, in a fifth of the tokens. Other text falls back to words and letters.
    """
    text = "".join(line + "\n" for line in lines)
    phrases = collections.Counter(_PHRASE.findall(text))
    frequent = [phrase for phrase, _ in phrases.most_common(_MOST_PHRASES)]
    # Words serve only where whole phrases cannot cover the text.
    rest = "".join(sorted(phrases.keys() - set(frequent)))
    common = collections.Counter(_WORD.findall(rest)).most_common(_MOST_WORDS)
    letters = sorted(set(text + string.digits + string.ascii_letters + string.punctuation + " \n"))
    pieces = dict.fromkeys([_UNKNOWN, *letters, *words, *frequent, *(word for word, _ in common)])
    # With equal scores, a unigram model spells a text in the fewest pieces.
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([_STOP, _REPLY])
    stop_tokens = (tokenizer.get_vocab()[_STOP],)
    return ChatFormat(tokenizer.to_str(), {"default": _TEMPLATE}, stop_tokens, by_part=True)
