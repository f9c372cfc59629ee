"""Reads the action or remark out of a free-text response."""

import re
from collections.abc import Sequence

from mage_jax.games.protocol import plain

_THINK_TAG = re.compile(r"<\s*(/?)\s*think\s*>", re.IGNORECASE)
_OUR_TAG = re.compile(r"<\s*/?\s*(?:action|remark|think)\s*>", re.IGNORECASE)
# How the chat templates of Qwen, Llama, DeepSeek, Gemma and Mistral mark their turns.
_TURN_MARK = re.compile(
    r"<[|｜][^<>\s]*>|<\w+\|>|<(?:start|end)_of_turn>|<(?:/?s|bos|eos)>|<</?SYS>>|\[/?INST\]"
)
_HARMLESS = str.maketrans("<>[]", "‹›‹›")


def read_tag(response: str, tag: str) -> str | None:
    """The contents of the last `<tag>…</tag>` outside the reasoning, or None.

    A response that ends inside its reasoning has none. A closing think tag that was never opened
    makes reasoning of all that precedes it.
    """
    pieces = _THINK_TAG.split(response)
    outside, thinking = [pieces[0]], False
    for slash, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if slash:
            outside = [*outside, text] if thinking else [text]
        thinking = not slash
    if thinking:
        return None
    opening, closing = rf"<\s*{tag}\s*>", rf"<\s*/\s*{tag}\s*>"
    pattern = re.compile(rf"{opening}((?:(?!{opening}).)*?){closing}", re.IGNORECASE | re.DOTALL)
    found = [match for text in outside for match in pattern.findall(text)]
    return found[-1].strip() if found else None


def without_turn_marks(text: str) -> str:
    """`text` with other brackets round whatever a tokenizer might take for a turn of the chat."""
    return _TURN_MARK.sub(lambda mark: mark[0].translate(_HARMLESS), text)


def as_message(text: str) -> str:
    """`text` as another seat may be shown it: with no turn of the chat and none of our tags."""
    return _OUR_TAG.sub(lambda tag: tag[0].translate(_HARMLESS), without_turn_marks(text))


def spell_as_listed(text: str, actions: Sequence[str]) -> str:
    """The action that differs from `text` only in case and spaces, or else `text` itself."""
    if text in actions:
        return text
    wanted = plain(text)
    return next((action for action in actions if plain(action) == wanted), text)
