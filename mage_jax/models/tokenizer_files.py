"""Reads a Hugging Face model's tokenizer, its chat templates and its stop tokens."""

import dataclasses
import datetime
import json
import re
from pathlib import Path
from typing import Any

from mage_jax.errors import UserError
from mage_jax.messages import Conversation
from mage_jax.models.hub import read_json
from mage_jax.tokens.requests import Tokens
from mage_jax.tokens.template import ChatFormat, Template

_SAMPLE = 'You hold the "King" & 2 chips.\n\nDon\'t wait: <action>bet</action>, or pass?'
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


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
