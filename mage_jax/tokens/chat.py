"""Text to tokens and back, without letting text become a control token."""

import dataclasses
import functools
import json
from collections.abc import Sequence

import tokenizers

from mage_jax.errors import UserError
from mage_jax.tokens.requests import Tokens


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """A tokenizer and what its chat template puts around a single user message.

    Attributes:
      tokenizer: The contents of a `tokenizer.json`.
      opening: The template's text before the message.
      closing: Its text after the message, up to where the model starts to write.
      stop_tokens: The ids that end a response; the first is the usual one.
    """

    tokenizer: str = dataclasses.field(repr=False)
    opening: str
    closing: str
    stop_tokens: Tokens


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
        self.opening = tuple(self._full.encode(chat.opening, add_special_tokens=False).ids)
        self.closing = tuple(self._full.encode(chat.closing, add_special_tokens=False).ids)
        self.opens_reasoning = chat.closing.rstrip().endswith("<think>")
        # Prompts are built from lines that recur thousands of times in a step.
        self.encode = functools.lru_cache(maxsize=8192)(self._encode)

    def _encode(self, text: str) -> Tokens:
        return tuple(self._plain.encode(text, add_special_tokens=False).ids)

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
