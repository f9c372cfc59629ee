"""The forms that a reply can take: how one is asked of the sampler, read, and spelt."""

import abc
import dataclasses
import functools
import re
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from mage_jax.config.settings import RolloutSettings
from mage_jax.errors import UserError
from mage_jax.games.protocol import plain
from mage_jax.messages import Answer, Constraints, Message, ToolCall
from mage_jax.rollout.guidance import Sample, draw_guided
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Choice, Forced, Free, Request, Response, Segment, Tokens
from mage_jax.tokens.template import END_THINKING, START_THINKING
from mage_jax.tools import Tool, parameters_of

Segments = tuple[Segment, ...]
ACTION, NOTE = "action", "remark"  # The names of their tags.
TAGS = ("<action>", "</action>", "<remark>", "</remark>")

_THINK_TAG = re.compile(r"<\s*(/?)\s*think\s*>", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """An action or a note, by its `tag`, of at most `limit` tokens and perhaps among `options`.

    Asking for one or spelling one raises `UserError` if it cannot fit. `thinking` always says
    whether the prompt has opened a think block.
    """

    tag: str
    limit: int
    options: tuple[str, ...] = ()

    @abc.abstractmethod
    def segments(self, codec: Codec, thinking: bool) -> Segments:
        """What holds the sampler to this form."""

    @abc.abstractmethod
    def read(self, response: Response, codec: Codec, thinking: bool) -> Any:
        """The action or note in a response to `segments`, or None if it has none."""

    @abc.abstractmethod
    def spell(self, answer: str, codec: Codec, thinking: bool) -> Tokens:
        """A whole reply that gives `answer`. A note is cut to fit."""

    async def draw(
        self, sample: Sample, request: Request, codec: Codec, thinking: bool
    ) -> Response:
        """The response to `request`, which asks for `segments`."""
        return await sample(request)

    def within(self, spare: int) -> "Form":
        """The form for a prompt that is so many tokens short of its own limit."""
        return self

    def read_text(self, text: str, calls: tuple[ToolCall, ...] = ()) -> Any:
        """What `read` gives, for a model that nothing held to this form."""
        return self._as_option(read_tag(text, self.tag))

    def _as_option(self, answer: str | None) -> str | None:
        """The option that `answer` is but for emphasis or a full stop, or else `answer`."""
        bare = spell_as_listed((answer or "").strip(".*`'\""), self.options)
        return bare if bare in self.options and answer not in self.options else answer

    def _chosen(self, response: Response, codec: Codec, thinking: bool) -> str:
        """The option that `response` ends with, if its last segment is a choice among them."""
        *before, choice = segments_of(self, codec, thinking)
        assert isinstance(choice, Choice)
        return self.options[choice.options.index(response.segment(len(before)))]

    def _choice(self, codec: Codec, opening: str, ending: Tokens) -> Choice:
        """Among the options, each with the `ending` that tells "up" from "up, left"."""
        spelt = tuple(codec.encode(opening + each) + ending for each in self.options)
        if len(set(spelt)) < len(set(self.options)):
            alike = [a for a, b in zip(self.options, spelt, strict=True) if spelt.count(b) > 1]
            raise UserError(
                f"The model's tokenizer cannot tell the actions {alike} apart, as it lacks some of"
                " their characters. Spell them otherwise, or use another model."
            )
        return Choice(spelt)

    def _check_room(self, what: str, tokens: int) -> None:
        if tokens > self.limit:
            raise UserError(
                f"{what} takes {tokens} tokens, but rollout.response_tokens is {self.limit}."
                " Raise it."
            )


@functools.lru_cache(maxsize=1024)
def segments_of(form: Form, codec: Codec, thinking: bool) -> Segments:
    """Equal segments become one object, which a message between processes holds only once."""
    return form.segments(codec, thinking)


class Bare(Form):
    """One of the options alone, or else text with no tag."""

    def segments(self, codec: Codec, thinking: bool) -> Segments:
        if not self.options:
            return (Free(self.limit),)
        choice = self._choice(codec, codec.reply_space, codec.stop_tokens[:1])
        self._check_room("An action", max(map(len, choice.options)))
        return (choice,)

    def read(self, response: Response, codec: Codec, thinking: bool) -> str:
        if self.options:
            return self._chosen(response, codec, thinking)
        text = codec.decode(response.tokens)
        return text.strip() if self.tag == ACTION else text

    def spell(self, answer: str, codec: Codec, thinking: bool) -> Tokens:
        tokens = (*codec.encode(codec.reply_space + answer), codec.stop_tokens[0])
        return tokens[: self.limit] if self.tag == NOTE else tokens

    def read_text(self, text: str, calls: tuple[ToolCall, ...] = ()) -> str | None:
        if text.rfind(START_THINKING) > text.rfind(END_THINKING):
            return None
        tagged = read_tag(text, self.tag)
        return self._as_option(
            text.rpartition(END_THINKING)[2].strip() if tagged is None else tagged
        )


class Tagged(Form):
    """Free text, in which the model has to write its own tag."""

    def segments(self, codec: Codec, thinking: bool) -> Segments:
        return (Free(self.limit),)

    def read(self, response: Response, codec: Codec, thinking: bool) -> str | None:
        opening = START_THINKING if thinking else ""
        return read_tag(opening + codec.decode(response.tokens), self.tag)

    def spell(self, answer: str, codec: Codec, thinking: bool) -> Tokens:
        """The pieces are encoded apart, as guidance writes them."""
        opening = codec.end_of_thinking if thinking else ()
        opening += codec.encode(f"{codec.reply_space}<{self.tag}>")
        closing = (*codec.encode(f"</{self.tag}>"), codec.stop_tokens[0])
        contents, tags = codec.encode(answer), len(opening + closing)
        if self.tag == NOTE:
            self._check_room("A note", tags + 1)
        else:
            self._check_room("An action", tags + len(contents))
        return opening + contents[: self.limit - tags] + closing


class Guided(Tagged):
    """Free reasoning, and then a tag that is completed for the model."""

    def segments(self, codec: Codec, thinking: bool) -> Segments:
        opening, closing = f"<{self.tag}>", f"</{self.tag}>"
        if self.options:
            choice = self._choice(codec, "", (*codec.encode(closing), codec.stop_tokens[0]))
            reserved = _most_forced(opening, codec) + max(map(len, choice.options))
            self._check_room("A guided action", reserved + 1)
            return Free(self.limit - reserved, opening, thinking), choice
        ending = _most_forced(closing, codec) + 1
        reserved = _most_forced(opening, codec) + ending
        self._check_room(f"A guided {self.tag}", reserved + 2)
        # Reasoning gets at most three quarters of the room that the tags leave.
        reasoning = Free((self.limit - reserved) * 3 // 4, opening, thinking)
        return reasoning, Free(self.limit - ending, closing), Forced(codec.stop_tokens[:1])

    def read(self, response: Response, codec: Codec, thinking: bool) -> str:
        if self.options:
            return self._chosen(response, codec, thinking)
        return codec.decode(response.segment(1)).partition(f"</{self.tag}")[0].strip()


@dataclasses.dataclass(frozen=True)
class ChatForm(Form):
    """An assistant's message, read as an `Answer`: one of the options, or else text and calls.

    Attributes:
      guided: Whether each call is held to the schema of one of `tools`.
      usual_limit: The run's own, for which even the longest prompt leaves room.
    """

    tools: tuple[str, ...] = ()
    guided: bool = False
    constraints: Constraints = dataclasses.field(default_factory=Constraints)
    usual_limit: int = sys.maxsize

    @classmethod
    def plain(cls) -> "ChatForm":
        """For a hosted model, whose limit is `api.max_tokens`."""
        return cls(ACTION, 0)

    def within(self, spare: int) -> "ChatForm":
        return dataclasses.replace(self, limit=min(self.limit, self.usual_limit + max(spare, 0)))

    def segments(self, codec: Codec, thinking: bool) -> Segments:
        if self.tools:
            _ = codec.calls  # Or the model would be asked without them.
        if not self.options:
            return (Free(self.limit, thinking=thinking, stop=self.constraints.stop),)
        (choice,) = Bare(self.tag, self.limit, self.options).segments(codec, thinking)
        return (Forced(codec.end_of_thinking), choice) if thinking else (choice,)

    async def draw(
        self, sample: Sample, request: Request, codec: Codec, thinking: bool
    ) -> Response:
        required = self.constraints.required
        if (self.guided or required) and self.tools and not self.options:
            tools = tuple(
                each for each in self.tools if not required or Tool(each).name in required
            )
            return await draw_guided(sample, request, codec, tools, must_call=bool(required))
        return await sample(request)

    def read(self, response: Response, codec: Codec, thinking: bool) -> Answer:
        if self.options:
            return Answer(Message("assistant", (self._chosen(response, codec, thinking),)))
        text = codec.decode(response.tokens).removeprefix(codec.reply_space)
        reasoning, text = split_reasoning(START_THINKING * thinking + text)
        text = before_stop(text, self.constraints.stop)
        parsed = codec.calls.parse(text, parameters_of(self.tools)) if self.tools else None
        content, calls, fault = parsed or (text, (), "")
        calls = calls[:1] if self.constraints.single_call else calls
        return Answer(Message("assistant", (content,), reasoning, calls), fault)

    def read_text(self, text: str, calls: tuple[ToolCall, ...] = ()) -> Answer:
        reasoning, content = split_reasoning(text)
        content = self._as_option(content.strip()) or "" if self.options else content
        return Answer(Message("assistant", (content,), reasoning, calls))

    def spell(self, answer: str, codec: Codec, thinking: bool) -> Tokens:
        opening = codec.end_of_thinking if thinking else ()
        return opening + Bare(self.tag, self.limit).spell(answer, codec, thinking)


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning with which a reply opens, if any, and the rest of it."""
    if not text.lstrip().startswith(START_THINKING):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix(START_THINKING).partition(END_THINKING)
    return reasoning.strip(), rest.lstrip()


def before_stop(text: str, stop: Sequence[str]) -> str:
    """`text` up to the first of the texts in `stop`."""
    return text[: min((at for each in stop if (at := text.find(each)) >= 0), default=None)]


def _most_forced(tag: str, codec: Codec) -> int:
    """The most tokens that are forced to end a segment with `tag`."""
    return len(codec.end_of_thinking) + len(codec.encode(tag))


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """Free text with tags: the `Form` of each reply, its wording, and what it is charged.

    Attributes:
      is_free: Whether a model may think aloud, and so may fail to give a listed action.
      rule, asks_for_action, asks_for_note: Our own wording of the prompts.
      asks_for_tag: Follows a memory's own request for a note.
    """

    rollout: RolloutSettings
    form: type[Form]
    is_free: ClassVar[bool] = True
    rule: ClassVar[str] = ""
    asks_for_action: ClassVar[str] = (
        "Think if you need to, then give your action between <action> and </action>."
    )
    asks_for_note: ClassVar[str] = (
        "That episode is over. Work out what it taught you and what to do differently, then write a"
        " note for your next episode between <remark> and </remark>."
    )
    asks_for_tag: ClassVar[str] = " Put the note between <remark> and </remark>."

    def action(self, actions: tuple[str, ...]) -> Form:
        return self.form(ACTION, self.rollout.longest_response, actions)

    def message(self, tools: tuple[str, ...], constraints: Constraints) -> ChatForm:
        usual = self.action(constraints.choices)
        limit = constraints.limit or usual.limit
        guided = self.rollout.guided
        return ChatForm(ACTION, limit, usual.options, tools, guided, constraints, usual.limit)

    def note(self) -> Form:
        return self.form(NOTE, self.rollout.longest_response)

    def open_tokens(self, codec: Codec) -> Sequence[int]:
        """The ids that the model may write wherever it is not choosing among actions."""
        return range(codec.size)

    def length_penalty(self, response: Response, is_rewrite: bool) -> float:
        """The charge for a reply. A note `is_rewrite` unless it is appended to a log."""
        return self._charge(response, self.rollout.longest_response)

    def _charge(self, response: Response, limit: int) -> float:
        return self.rollout.length_penalty * max(0.0, 2 * len(response.tokens) / limit - 1)


class ListedFormat(ReplyFormat):
    """A legal action alone, or a short note that holds no control token."""

    is_free = False
    rule = "Reply with your action alone."
    asks_for_action = ""
    asks_for_note = "Write a short note for your next episode."
    asks_for_tag = ""

    def action(self, actions: tuple[str, ...]) -> Form:
        if not actions and self.rollout.note_words:
            raise UserError(
                "The game lists no actions, and rollout.note_words would be all that the model can"
                " write. Set it to nothing."
            )
        return super().action(actions)

    def note(self) -> Form:
        return self.form(NOTE, self.rollout.longest_note)

    def open_tokens(self, codec: Codec) -> Sequence[int]:
        words = self.rollout.note_words
        for word in words:
            if len(codec.encode(word)) != 1:
                raise UserError(f"rollout.note_words: '{word}' is not one token for this model.")
        return sorted({codec.encode(word)[0] for word in words}) or codec.text_tokens()

    def length_penalty(self, response: Response, is_rewrite: bool) -> float:
        return self._charge(response, self.rollout.longest_note) if is_rewrite else 0.0


def reply_format(rollout: RolloutSettings) -> ReplyFormat:
    """The format that `rollout.constrained` and `rollout.guided` ask for."""
    if rollout.constrained and rollout.guided:
        raise UserError("rollout.guided is for free text: set rollout.constrained=false as well.")
    if rollout.constrained:
        return ListedFormat(rollout, Bare)
    return ReplyFormat(rollout, Guided if rollout.guided else Tagged)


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


def spell_as_listed(text: str, actions: Sequence[str]) -> str:
    """The action that differs from `text` only in case and spaces, or else `text` itself."""
    if text in actions:
        return text
    wanted = plain(text)
    return next((action for action in actions if plain(action) == wanted), text)
