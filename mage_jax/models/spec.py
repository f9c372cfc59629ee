"""The starting model apart from its weights: a pretrained one's, or the tiny model's."""

import collections
import dataclasses
import datetime
import json
import re
import string
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from mage_jax.config.settings import ModelSettings, TinySettings
from mage_jax.errors import UserError
from mage_jax.messages import Conversation
from mage_jax.models import hub
from mage_jax.models.architecture import KNOWN, Architecture
from mage_jax.models.hub import read_json
from mage_jax.tokens.calls import CLOSE_CALL, OPEN_CALL
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Tokens
from mage_jax.tokens.template import ChatFormat, Template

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
    {%- for call in message.get('tool_calls', []) %}<tool_call>
      {{- call['function'] | tojson }}</tool_call>
    {%- endfor %}<|end|>
  {%- else %}{{ message['content'] }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|reply|>{% endif %}"""
_SAMPLE = 'You hold the "King" & 2 chips.\n\nDon\'t wait: <action>bet</action>, or pass?'
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All of the starting model but its weights. A run stores it, so it never shifts under one.

    Attributes:
      revision: The commit of a source on the hub, or the step of one that is an earlier run.
      base_revision: For an adapter, the commit of its base model on the hub.
      fingerprints: Of the files of a source that is a folder.
    """

    architecture: Architecture
    chat: ChatFormat
    revision: str | None = None
    base_revision: str | None = None
    fingerprints: Mapping[str, Any] = dataclasses.field(default_factory=dict)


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


def frequent_phrases(rendered: Iterable[str]) -> list[str]:
    """What should be single tokens, in conversations that the tiny template has `rendered`."""
    marks = "|".join(map(re.escape, (_STOP, _REPLY, OPEN_CALL, CLOSE_CALL)))
    pieces = (piece for text in rendered for piece in re.split(marks, text))
    phrases = collections.Counter(
        phrase for piece in pieces for phrase in re.findall(f"{_PHRASE.pattern}|.+", piece)
    )
    frequent = [phrase for phrase, _ in phrases.most_common(_MOST_PHRASES)]
    rest = " ".join(sorted(phrases.keys() - set(frequent)))
    common = collections.Counter(_WORD.findall(rest)).most_common(_MOST_WORDS)
    return [OPEN_CALL, CLOSE_CALL, *frequent, *(word for word, _ in common)]


def read_chat(folder: Path, thinking: bool) -> ChatFormat:
    """The chat format of the model in `folder`, in or out of its thinking mode."""
    tokenizer = _load_tokenizer(folder)
    named = tokenizer.chat_template
    templates = named if isinstance(named, dict) else {"default": named}
    if not templates.get("default"):
        raise UserError(f"The model in {folder} has no chat template. Use an instruct model.")
    chat = ChatFormat(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        templates={name: _with_date(template) for name, template in templates.items()},
        stop_tokens=_listed_stops(folder, tokenizer),
        variables=tokenizer.special_tokens_map | {"enable_thinking": thinking},
    )
    template = Template(chat)
    try:
        template.prompt(Conversation.asking(_SAMPLE))
    except UserError as error:
        raise UserError(f"The model in {folder} cannot be used. {error}") from error
    if not template.around("user"):
        raise UserError(f"The chat template in {folder} must write the user's message once.")
    if not (stops := _end_of_turn_first(chat.stop_tokens, template, tokenizer)):
        raise UserError(f"The model in {folder} names no end-of-sequence token.")
    return dataclasses.replace(chat, stop_tokens=stops)


def _with_date(template: str) -> str:
    """`template` with today's date written in, so that a run's prompts are the same tomorrow."""
    now = datetime.datetime.now()
    return _TODAY.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)


def _load_tokenizer(folder: Path) -> Any:
    import transformers  # Slow to import.

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        back = tokenizer.backend_tokenizer.decode(
            tokenizer.encode(_SAMPLE, add_special_tokens=False)
        )
    except Exception as error:  # Each kind of tokenizer raises errors of its own.
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
    if back.strip() != _SAMPLE:
        raise UserError(
            f"The tokenizer in {folder} turns {_SAMPLE!r} into {back!r}. Its tokenizer.json is"
            " missing, or does not suit the tokenizer_class in tokenizer_config.json."
        )
    return tokenizer


def _listed_stops(folder: Path, tokenizer: Any) -> Tokens:
    path = folder / "generation_config.json"
    if not path.exists():  # Then transformers takes them from the model's config.
        path = folder / "config.json"
    listed = read_json(path).get("eos_token_id")
    stops = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    stops = [stop for stop in stops if stop is not None]
    for stop in stops:
        if type(stop) is not int or not 0 <= stop < len(tokenizer):
            raise UserError(
                f"{path} names the end-of-sequence token {stop!r}, but the tokenizer's ids go from"
                f" 0 to {len(tokenizer) - 1}."
            )
    return tuple(dict.fromkeys(stops))


def _end_of_turn_first(listed: Tokens, template: Template, tokenizer: Any) -> Tokens:
    """The `listed` stop tokens, after the one with which the template ends a reply.

    That one may not be listed. It is then the added token that follows a reply whether or not the
    conversation goes on, unlike one that opens the next turn.
    """

    def added_tokens(texts: list[str]) -> list[int]:
        ids = tokenizer.encode("".join(texts), add_special_tokens=False)
        added = tokenizer.added_tokens_decoder
        return [each for each in ids if each in added and not added[each].content.isspace()]

    between = added_tokens(template.around("user", "assistant", "user")[2:3])
    last = added_tokens(template.around("user", "assistant", asking=False)[2:])
    ending = between[:1] if between[:1] == last[:1] else []
    written = between or added_tokens(template.around("user")[1:])
    return tuple(dict.fromkeys([*ending, *(each for each in written if each in listed), *listed]))
