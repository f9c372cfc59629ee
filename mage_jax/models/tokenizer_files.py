"""Reads a Hugging Face model's tokenizer, and what its chat template puts around messages.

The game workers build prompts without transformers, from the pieces that are found here. So each
piece is checked against what transformers makes of a sample conversation.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mage_jax.errors import UserError
from mage_jax.models.hub import read_json
from mage_jax.tokens.chat import END_THINKING, START_THINKING, ChatFormat, Codec
from mage_jax.tokens.requests import Tokens

_MESSAGE = "MAGEJAXMESSAGE"
_SAMPLE = 'You hold the "King" & 2 chips.\n\nDon\'t wait: <action>bet</action>, or pass?'
_ALONE, _WITH_SYSTEM, _WITH_REPLY = ("user",), ("system", "user"), ("user", "assistant", "user")


@dataclasses.dataclass(frozen=True)
class _Template:
    """The chat template of a tokenizer of transformers, in or out of its thinking mode."""

    tokenizer: Any
    thinking: bool

    def render(self, roles: Sequence[str], texts: Sequence[str], tokenize: bool = False) -> Any:
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)],
            tokenize=tokenize,
            return_dict=False,
            add_generation_prompt=True,
            enable_thinking=self.thinking,
        )

    def around(self, roles: Sequence[str], message: str = _MESSAGE) -> tuple[str, ...]:
        """Its text before, between and after such messages; nothing if it does not take them."""
        try:
            pieces = self.render(roles, [message] * len(roles)).split(_MESSAGE)
        except Exception:  # A template is a program, and may raise anything.
            return ()
        return tuple(pieces) if len(pieces) == len(roles) + 1 else ()

    def trimmed_roles(self, side: int) -> tuple[str, ...]:
        """The roles whose messages lose the white space at their start (side 0) or end (side 1)."""
        spaced = f"{_MESSAGE} " if side else f" {_MESSAGE}"
        places = {"system": (_WITH_SYSTEM, 0), "user": (_ALONE, 0), "assistant": (_WITH_REPLY, 1)}
        return tuple(
            role
            for role, (roles, at) in places.items()
            if (pieces := self.around(roles))
            and self.around(roles, spaced)[at + side :][:1] == (pieces[at + side],)
        )

    def agrees_with(self, codec: Codec, roles: Sequence[str]) -> bool:
        """Whether `codec` gives a sample conversation the ids that transformers gives it."""
        texts = [f"{role}: {_SAMPLE}\n" for role in roles]
        system, messages = (texts[0], texts[1:]) if roles[0] == "system" else ("", texts)
        expected = self.render(roles, texts, tokenize=True)
        return list(codec.encode_conversation(system, messages)) == expected


def read_chat(folder: Path, thinking: bool) -> ChatFormat:
    """The chat format of the model in `folder`, in or out of its thinking mode."""
    template = _Template(_load_tokenizer(folder), thinking)
    try:
        template.render(_ALONE, [_SAMPLE])
    except Exception as error:
        raise UserError(
            f"The chat template in {folder} fails on a user message: {error}"
        ) from error
    if not (pieces := template.around(_ALONE)):
        raise UserError(f"The chat template in {folder} must write the user's message once.")
    opening, closing = pieces
    around_reply = template.around(_WITH_REPLY)[1:3]
    chat = ChatFormat(
        template.tokenizer.backend_tokenizer.to_str(),
        opening,
        closing,
        _stop_tokens(folder, template.tokenizer, around_reply[-1] if around_reply else closing),
        around_system=template.around(_WITH_SYSTEM)[:2],
        around_reply=around_reply,
        trimmed_starts=template.trimmed_roles(0),
        trimmed_ends=template.trimmed_roles(1),
        whole_text=True,
    )
    chat = _checked(chat, template, folder)
    if not thinking and closing.rstrip().endswith(START_THINKING):  # It has no other mode.
        return dataclasses.replace(chat, closing=f"{closing}\n{END_THINKING}\n\n")
    return chat


def _load_tokenizer(folder: Path) -> Any:
    import transformers  # Slow to import, and the tiny model has no use for it.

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
    if not tokenizer.chat_template:
        raise UserError(f"The model in {folder} has no chat template. Use an instruct model.")
    return tokenizer


def _checked(chat: ChatFormat, template: _Template, folder: Path) -> ChatFormat:
    """`chat` without the kinds of message that it would encode otherwise than transformers does."""
    codec = Codec(chat)
    if not template.agrees_with(codec, _ALONE):
        raise UserError(
            f"The chat template in {folder} rewrites the user's message, which is not supported."
            " It may only trim the message and put text around it."
        )
    if chat.around_system and not template.agrees_with(codec, _WITH_SYSTEM):
        chat = dataclasses.replace(chat, around_system=())
    if chat.around_reply and not template.agrees_with(codec, _WITH_REPLY):
        chat = dataclasses.replace(chat, around_reply=())
    return chat


def _stop_tokens(folder: Path, tokenizer: Any, after_reply: str) -> Tokens:
    """Every id that ends a response, and first the one with which the template ends a turn."""
    path = folder / "generation_config.json"
    if not path.exists():  # Then transformers takes them from the model's config.
        path = folder / "config.json"
    listed = read_json(path).get("eos_token_id")
    stops = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    stops = [stop for stop in stops if stop is not None]
    if not stops:
        raise UserError(f"The model in {folder} names no end-of-sequence token.")
    if beyond := [
        stop for stop in stops if type(stop) is not int or not 0 <= stop < len(tokenizer)
    ]:
        raise UserError(
            f"{path} names the end-of-sequence token {beyond[0]!r}, but the tokenizer's ids go from"
            f" 0 to {len(tokenizer) - 1}."
        )
    ending = tokenizer.encode(after_reply, add_special_tokens=False)
    return tuple(
        sorted(
            dict.fromkeys(stops),
            key=lambda stop: ending.index(stop) if stop in ending else len(ending),
        )
    )
