"""Text to tokens and back, without letting text become a control token."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

from mage_jax.errors import UserError
from mage_jax.tokens.requests import Tokens

START_THINKING, END_THINKING = "<think>", "</think>"
_THINK_TAG = re.compile(f"({START_THINKING}|{END_THINKING})")


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """A tokenizer and what its chat template puts around messages.

    Attributes:
      tokenizer: The contents of a `tokenizer.json`.
      opening: The template's text before a first user message.
      closing: Its text after the message, up to where the model starts to write.
      stop_tokens: The ids that end a response; the first is the usual one.
      around_system: What stands in place of `opening`, before and after a system message. Empty if
        the template takes none.
      around_reply: The text before an earlier reply, and between that and the next user message.
      trimmed_starts: The roles from whose messages the template removes leading white space.
      trimmed_ends: Those from whose messages it removes trailing white space.
      whole_text: Whether a prompt is encoded as one text, as transformers does. Otherwise each line
        is encoded alone, which is quicker. The tiny model and runs of the first release do that.
    """

    tokenizer: str = dataclasses.field(repr=False)
    opening: str
    closing: str
    stop_tokens: Tokens
    around_system: tuple[str, ...] = ()
    around_reply: tuple[str, ...] = ()
    trimmed_starts: tuple[str, ...] = ()
    trimmed_ends: tuple[str, ...] = ()
    whole_text: bool = False

    @property
    def template_text(self) -> str:
        """All that the template writes, in no useful order."""
        return "".join([self.opening, self.closing, *self.around_system, *self.around_reply])

    def trim(self, role: str, message: str) -> str:
        """What the template leaves of a message."""
        message = message.lstrip() if role in self.trimmed_starts else message
        return message.rstrip() if role in self.trimmed_ends else message


class Codec:
    """Encodes and decodes in one `ChatFormat`.

    Attributes:
      encode: Gives the tokens of text that goes on from other text.
      reply_space: The space that stands before a reply's first word, as in Llama 2, or else "".
    """

    def __init__(self, chat: ChatFormat) -> None:
        spec = json.loads(chat.tokenizer) | {"truncation": None, "padding": None}
        self._full = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # Without its added tokens, a tokenizer spells "<|im_end|>" out like any other text.
        plain = spec | {"added_tokens": []}
        if chat.whole_text:
            plain |= {key: _without_prefix(spec[key]) for key in ("normalizer", "pre_tokenizer")}
        self._plain = tokenizers.Tokenizer.from_str(json.dumps(plain))
        self._added_tokens = {token["id"] for token in spec["added_tokens"]}
        self._control_tokens = {t["id"] for t in spec["added_tokens"] if _is_control(t, chat)}
        self.size = max(self._full.get_vocab().values()) + 1
        self.stop_tokens = chat.stop_tokens
        self.chat = chat
        # Prompts are built from lines that recur thousands of times in a step.
        self.encode = functools.lru_cache(maxsize=8192)(self._encode)
        self._encode_line = functools.lru_cache(maxsize=8192)(
            lambda line: self._encode(f"{line}\n")
        )
        self.opening = functools.lru_cache(maxsize=16)(self._opening)
        self.closing = self._encode_template(chat.closing)
        self.opens_reasoning = chat.closing.rstrip().endswith(START_THINKING)
        self.can_think = self.opens_reasoning or START_THINKING in self._full.get_vocab()
        self.end_of_thinking = self._encode_template(f"{END_THINKING}\n\n") * self.can_think
        self.reply_space = " " if chat.whole_text and self._replies_start_with_a_space() else ""

    def _encode(self, text: str) -> Tokens:
        return tuple(self._plain.encode(text, add_special_tokens=False).ids)

    def _encode_template(self, text: str) -> Tokens:
        return tuple(self._full.encode(text, add_special_tokens=False).ids)

    def _replies_start_with_a_space(self) -> bool:
        """The space may come from the template, or from the tokenizer after a control token."""
        before = self.chat.closing
        if self.chat.around_reply[:1] == (before + " ",):
            before += " "
        return self._encode_template(before + "A") == self.closing + self.encode(" A")

    def _opening_parts(self, system: str) -> list[str]:
        if not system:
            return [self.chat.opening]
        if not self.chat.around_system:
            raise UserError("This model's chat template takes no system message.")
        before, after = self.chat.around_system
        return [before, self.chat.trim("system", system), after]

    def _opening(self, system: str) -> Tokens:
        """The tokens before the first user message, with this system prompt or the usual one."""
        return self._encode_parts(self._opening_parts(system))

    def encode_lines(self, system: str, lines: Sequence[str]) -> Tokens:
        """The prompt after one user message, which is `lines` with a line break after each."""
        if self.chat.whole_text:
            return self.encode_conversation(system, ["".join(line + "\n" for line in lines)])
        tokens = list(self.opening(system))
        for line in map(self._encode_line, lines):
            tokens += line
        return (*tokens, *self.closing)

    def encode_conversation(self, system: str, messages: Sequence[str]) -> Tokens:
        """The prompt after `messages`, which are the user's and the assistant's in turn."""
        chat = self.chat
        parts = [*self._opening_parts(system), chat.trim("user", messages[0])]
        for reply, message in zip(messages[1::2], messages[2::2], strict=True):
            if not chat.around_reply:
                raise UserError("This model's chat template takes only one user message.")
            before, after = chat.around_reply
            answer = reply.rpartition(END_THINKING)[2].lstrip("\n") if self.can_think else reply
            parts += [before, chat.trim("assistant", answer), after, chat.trim("user", message)]
        return self._encode_parts([*parts, chat.closing])

    def _encode_parts(self, parts: Sequence[str]) -> Tokens:
        """Encodes the template's text and the messages, which take turns in `parts`."""
        tokens: list[int] = []
        if not self.chat.whole_text:
            for index, part in enumerate(parts):
                tokens += self.encode(part) if index % 2 else self._encode_template(part)
            return tuple(tokens)
        text, ends = "".join(parts), list(itertools.accumulate(map(len, parts)))
        messages = list(zip(ends[::2], ends[1::2], strict=False))
        whole = self._full.encode(text, add_special_tokens=False)
        for token, (start, end) in zip(whole.ids, whole.offsets, strict=True):
            # A control token may take in the white space beside it, even that of a message.
            spelt_by_a_message = token in self._control_tokens and any(
                text[max(start, first) : min(end, last)].strip() for first, last in messages
            )
            tokens += self.encode(text[start:end]) if spelt_by_a_message else (token,)
        return tuple(tokens)

    def encode_reply(self, text: str) -> Tokens:
        """`text` as the model would write it: think tags are its own tokens, and then it stops."""
        text = self.chat.trim("assistant", text)
        if self.opens_reasoning:
            text = text.removeprefix(START_THINKING).lstrip("\n")
        tokens = self.end_of_thinking if self.opens_reasoning and END_THINKING not in text else ()
        for index, piece in enumerate(_THINK_TAG.split(self.reply_space + text)):
            tokens += self._encode_template(piece) if index % 2 else self.encode(piece)
        return (*tokens, self.stop_tokens[0])

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, less a final stop token."""
        if tokens and tokens[-1] in self.stop_tokens:
            tokens = tokens[:-1]
        return self._full.decode(list(tokens), skip_special_tokens=False)

    def open_tokens(self, constrained: bool, note_words: Sequence[str] = ()) -> Sequence[int]:
        """The ids that the model may write wherever it is not choosing among actions.

        Args:
          constrained: Whether all that it writes freely is notes, which hold no control token.
          note_words: If given, the only words of those notes.
        """
        if not constrained:
            return range(self.size)
        if not note_words:
            return sorted(set(range(self.size)) - self._added_tokens | set(self.stop_tokens))
        for word in note_words:
            if len(self.encode(word)) != 1:
                raise UserError(f"rollout.note_words: '{word}' is not one token for this model.")
        return sorted({self.encode(word)[0] for word in note_words})


def _is_control(token: dict[str, Any], chat: ChatFormat) -> bool:
    """Whether an added token shapes a chat. Others, such as Gemma's line breaks, are only text."""
    marks = (START_THINKING, END_THINKING)
    if token["special"] or token["id"] in chat.stop_tokens or token["content"] in marks:
        return True
    return not token["content"].isspace() and token["content"] in chat.template_text


def _without_prefix(step: Any) -> Any:
    """A tokenizer's normaliser or pre-tokeniser, less the space that it puts before a text."""
    if isinstance(step, list):
        return [_without_prefix(each) for each in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    never = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: never.get(key, _without_prefix(value)) for key, value in step.items()}


def same_vocabulary(one: ChatFormat, other: ChatFormat) -> bool:
    """Whether each token id means the same in both."""
    first, second = (tokenizers.Tokenizer.from_str(chat.tokenizer) for chat in (one, other))
    return first.get_vocab() == second.get_vocab()
