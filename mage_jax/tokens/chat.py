"""Text to tokens and back, without letting text become a control token."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence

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
    """

    tokenizer: str = dataclasses.field(repr=False)
    opening: str
    closing: str
    stop_tokens: Tokens
    around_system: tuple[str, ...] = ()
    around_reply: tuple[str, ...] = ()


class Codec:
    """Encodes and decodes in one `ChatFormat`."""

    def __init__(self, chat: ChatFormat) -> None:
        spec = json.loads(chat.tokenizer) | {"truncation": None, "padding": None}
        self._full = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # Without its added tokens, a tokenizer spells "<|im_end|>" out like any other text.
        self._plain = tokenizers.Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
        self._control_tokens = {token["id"] for token in spec["added_tokens"]}
        self.size = max(self._full.get_vocab().values()) + 1
        self.stop_tokens = chat.stop_tokens
        self.chat = chat
        self.closing = self._encode_template(chat.closing)
        self.opens_reasoning = chat.closing.rstrip().endswith(START_THINKING)
        self.can_think = self.opens_reasoning or START_THINKING in self._full.get_vocab()
        self.end_of_thinking = self._encode_template(f"{END_THINKING}\n\n") * self.can_think
        self.opening = functools.lru_cache(maxsize=16)(self._opening)
        # Prompts are built from lines that recur thousands of times in a step.
        self.encode = functools.lru_cache(maxsize=8192)(self._encode)

    def _encode(self, text: str) -> Tokens:
        return tuple(self._plain.encode(text, add_special_tokens=False).ids)

    def _encode_template(self, text: str) -> Tokens:
        return tuple(self._full.encode(text, add_special_tokens=False).ids)

    def _opening(self, system: str) -> Tokens:
        """The tokens before the first user message, with this system prompt or the usual one."""
        if not system:
            return self._encode_template(self.chat.opening)
        if not self.chat.around_system:
            raise UserError("This model's chat template takes no system message.")
        before, after = map(self._encode_template, self.chat.around_system)
        return before + self.encode(system) + after

    def encode_conversation(self, system: str, messages: Sequence[str]) -> Tokens:
        """The prompt after `messages`, which are the user's and the assistant's in turn."""
        tokens = self.opening(system) + self.encode(messages[0])
        for reply, message in zip(messages[1::2], messages[2::2], strict=True):
            if not self.chat.around_reply:
                raise UserError("This model's chat template takes only one user message.")
            before, after = map(self._encode_template, self.chat.around_reply)
            answer = reply.rpartition(END_THINKING)[2].lstrip("\n") if self.can_think else reply
            tokens += before + self.encode(answer) + after + self.encode(message)
        return tokens + self.closing

    def encode_reply(self, text: str) -> Tokens:
        """`text` as the model would write it: think tags are its own tokens, and then it stops."""
        if self.opens_reasoning:
            text = text.removeprefix(START_THINKING).lstrip("\n")
        tokens = self.end_of_thinking if self.opens_reasoning and END_THINKING not in text else ()
        for index, piece in enumerate(_THINK_TAG.split(text)):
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
            return sorted(set(range(self.size)) - self._control_tokens | set(self.stop_tokens))
        for word in note_words:
            if len(self.encode(word)) != 1:
                raise UserError(f"rollout.note_words: '{word}' is not one token for this model.")
        return sorted({self.encode(word)[0] for word in note_words})


def same_vocabulary(one: ChatFormat, other: ChatFormat) -> bool:
    """Whether each token id means the same in both."""
    first, second = (tokenizers.Tokenizer.from_str(chat.tokenizer) for chat in (one, other))
    return first.get_vocab() == second.get_vocab()
