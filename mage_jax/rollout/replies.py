"""The forms that a model's reply can take: how to ask for one, how to read it, how to spell it."""

import abc
import functools
import re
from collections.abc import Sequence

from mage_jax.config.settings import RolloutSettings
from mage_jax.errors import UserError
from mage_jax.games.protocol import plain
from mage_jax.tokens.chat import START_THINKING, Codec
from mage_jax.tokens.requests import Choice, Forced, Free, Response, Segment, Tokens

Segments = tuple[Segment, ...]
TAGS = ("<action>", "</action>", "<remark>", "</remark>")
_THINK_TAG = re.compile(r"<\s*(/?)\s*think\s*>", re.IGNORECASE)
_OUR_TAG = re.compile(r"<\s*/?\s*(?:action|remark|think)\s*>", re.IGNORECASE)
# How the chat templates of Qwen, Llama, DeepSeek, Gemma and Mistral mark their turns.
_TURN_MARK = re.compile(
    r"<[|｜][^<>\s]*>|<\w+\|>|<(?:start|end)_of_turn>|<(?:/?s|bos|eos)>|<</?SYS>>|\[/?INST\]"
)
_HARMLESS = str.maketrans("<>[]", "‹›‹›")


class ReplyFormat(abc.ABC):
    """One form of reply. Asking for or spelling one raises `UserError` if it cannot fit."""

    def __init__(self, rollout: RolloutSettings, codec: Codec) -> None:
        self.rollout, self.codec = rollout, codec
        # Equal segments become one object, which a message between processes holds only once.
        self._action_segments = functools.lru_cache(maxsize=1024)(self._ask_action)
        self.ask_note = functools.cache(self._ask_note)

    def ask_action(self, actions: Sequence[str]) -> Segments:
        return self._action_segments(tuple(actions))

    @abc.abstractmethod
    def _ask_action(self, actions: Sequence[str]) -> Segments: ...

    @abc.abstractmethod
    def read_action(self, response: Response, actions: Sequence[str]) -> str | None: ...

    @abc.abstractmethod
    def spell_action(self, action: str) -> Tokens: ...

    @abc.abstractmethod
    def _ask_note(self) -> Segments: ...

    @abc.abstractmethod
    def read_note(self, response: Response) -> str | None: ...

    @abc.abstractmethod
    def spell_note(self, note: str) -> Tokens: ...

    def _chosen(self, response: Response, actions: Sequence[str]) -> str:
        """The action that `response` ends with, if its last segment is a choice among them."""
        *before, choice = self.ask_action(actions)
        assert isinstance(choice, Choice)
        return actions[choice.options.index(response.segment(len(before)))]

    def _check_room(self, what: str, tokens: int) -> None:
        if tokens > (limit := self.rollout.response_tokens):
            raise UserError(
                f"{what} takes {tokens} tokens, but rollout.response_tokens is {limit}. Raise it."
            )

    def _options(self, actions: Sequence[str], ending: Tokens) -> tuple[Tokens, ...]:
        """Each action with the `ending` that tells "up" from "up, left"."""
        options = tuple(self.codec.encode(action) + ending for action in actions)
        if len(set(options)) < len(set(actions)):
            alike = [a for a, o in zip(actions, options, strict=True) if options.count(o) > 1]
            raise UserError(
                f"The model's tokenizer cannot tell the actions {alike} apart, as it lacks some of"
                " their characters. Spell them otherwise, or use another model."
            )
        return options


class Listed(ReplyFormat):
    """`rollout.constrained`: a legal action alone, or a bare note. An open action is bare text."""

    def _ask_action(self, actions: Sequence[str]) -> Segments:
        if not actions:
            if self.rollout.note_words:
                raise UserError(
                    "The game lists no actions, and rollout.note_words would be all that the model"
                    " can write. Set it to nothing."
                )
            return (Free(self.rollout.response_tokens),)
        spaced = [self.codec.reply_space + action for action in actions]
        options = self._options(spaced, self.codec.stop_tokens[:1])
        self._check_room("An action", max(map(len, options)))
        return (Choice(options),)

    def read_action(self, response: Response, actions: Sequence[str]) -> str:
        if not actions:
            return self.codec.decode(response.tokens).strip()
        return self._chosen(response, actions)

    def spell_action(self, action: str) -> Tokens:
        return (*self.codec.encode(self.codec.reply_space + action), self.codec.stop_tokens[0])

    def _ask_note(self) -> Segments:
        return (Free(self.rollout.note_tokens),)

    def read_note(self, response: Response) -> str:
        return self.codec.decode(response.tokens)

    def spell_note(self, note: str) -> Tokens:
        return self.spell_action(note)[: self.rollout.note_tokens]


class Tagged(ReplyFormat):
    """Free text, in which the model has to write its own tag."""

    def _ask_action(self, actions: Sequence[str]) -> Segments:
        return (Free(self.rollout.response_tokens),)

    def read_action(self, response: Response, actions: Sequence[str]) -> str | None:
        return self._read(response, "action")

    def spell_action(self, action: str) -> Tokens:
        tokens = self._spell("action", self.codec.encode(action))
        self._check_room("An action", len(tokens))
        return tokens

    def _ask_note(self) -> Segments:
        return (Free(self.rollout.response_tokens),)

    def read_note(self, response: Response) -> str | None:
        return self._read(response, "remark")

    def spell_note(self, note: str) -> Tokens:
        tags = len(self._spell("remark", ()))
        self._check_room("A note", tags + 1)
        return self._spell("remark", self.codec.encode(note)[: self.rollout.response_tokens - tags])

    def _read(self, response: Response, tag: str) -> str | None:
        opening = START_THINKING if self.codec.opens_reasoning else ""
        return read_tag(opening + self.codec.decode(response.tokens), tag)

    def _spell(self, tag: str, contents: Tokens) -> Tokens:
        """The pieces are encoded apart, as guidance writes them."""
        opening = self.codec.encode_reply(f"<{tag}>")[:-1]
        return (*opening, *contents, *self.codec.encode(f"</{tag}>"), self.codec.stop_tokens[0])


class Guided(Tagged):
    """`rollout.guided`: free reasoning, and then a tag that is completed for the model."""

    def _ask_action(self, actions: Sequence[str]) -> Segments:
        if not actions:
            return self._reason_then_write("action")
        ending = (*self.codec.encode("</action>"), self.codec.stop_tokens[0])
        options = self._options(actions, ending)
        reserved = self._closing_tokens("<action>") + max(map(len, options))
        self._check_room("A guided action", reserved + 1)
        return self._reason("<action>", self.rollout.response_tokens - reserved), Choice(options)

    def read_action(self, response: Response, actions: Sequence[str]) -> str:
        if not actions:
            return self._contents(response, "action")
        return self._chosen(response, actions)

    def _ask_note(self) -> Segments:
        return self._reason_then_write("remark")

    def read_note(self, response: Response) -> str:
        return self._contents(response, "remark")

    def _reason(self, tag: str, limit: int) -> Free:
        return Free(limit, tag, thinking=self.codec.opens_reasoning)

    def _reason_then_write(self, tag: str) -> Segments:
        """Reasoning gets at most three quarters of the room that the tags leave."""
        opening, closing = f"<{tag}>", f"</{tag}>"
        ending = self._closing_tokens(closing) + 1
        reserved = self._closing_tokens(opening) + ending
        self._check_room(f"A guided {tag}", reserved + 2)
        limit = self.rollout.response_tokens
        reasoning = self._reason(opening, (limit - reserved) * 3 // 4)
        return reasoning, Free(limit - ending, closing), Forced(self.codec.stop_tokens[:1])

    def _closing_tokens(self, tag: str) -> int:
        """The most tokens that are forced to end a segment with `tag`."""
        return len(self.codec.end_of_thinking) + len(self.codec.encode(tag))

    def _contents(self, response: Response, tag: str) -> str:
        return self.codec.decode(response.segment(1)).partition(f"</{tag}")[0].strip()


def reply_format(rollout: RolloutSettings, codec: Codec) -> ReplyFormat:
    """The format that the config asks for."""
    if rollout.constrained:
        return Listed(rollout, codec)
    return Guided(rollout, codec) if rollout.guided else Tagged(rollout, codec)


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
