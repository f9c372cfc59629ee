"""A response in the making: which segment is next, when it ends, and what is written for it."""

import dataclasses
import functools
from collections.abc import Sequence

from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import (
    Choice,
    Drawn,
    Forced,
    Free,
    Response,
    Segment,
    Tokens,
    allowed_tokens,
)
from mage_jax.tokens.template import END_THINKING, START_THINKING


@dataclasses.dataclass(frozen=True)
class Draft:
    """A response that is either complete or waits for the model to draw its next token."""

    segments: tuple[Segment, ...]
    codec: Codec
    stop_tokens: Tokens
    response: Response

    @classmethod
    @functools.lru_cache(maxsize=256)
    def begin(
        cls,
        segments: tuple[Segment, ...],
        codec: Codec,
        stop_tokens: Tokens,
        begun: Response | None = None,
    ) -> "Draft":
        """The draft that starts with `begun`, or else from nothing."""
        return cls(segments, codec, stop_tokens, Response())._with(begun or Response())

    @property
    def segment(self) -> Segment | None:
        """The segment that is being written, or None once the response is complete."""
        index = len(self.response.ends)
        return self.segments[index] if index < len(self.segments) else None

    @property
    def written(self) -> Tokens:
        """What that segment holds so far."""
        return self.response.segment(len(self.response.ends))

    @property
    def allowed(self) -> Tokens:
        """The tokens among which the next is chosen, or none if it is free."""
        segment = self.segment
        return allowed_tokens(segment.options, self.written) if isinstance(segment, Choice) else ()

    def extended(self, tokens: Sequence[int], logprobs: Sequence[float]) -> "Draft":
        """The draft with as many of the drawn `tokens` as belong to the current segment."""
        segment, before = self.segment, self.response
        count = self._count_until_tag(segment, tokens) if isinstance(segment, Free) else 1
        drawn = Drawn(
            len(before.tokens), tuple(tokens[:count]), tuple(logprobs[:count]), self.allowed
        )
        after = Response(
            before.tokens + drawn.tokens, (*before.drawn, drawn), before.ends, before.cut_off
        )
        if isinstance(segment, Free):
            after = self._ended_if_due(segment, after, self.written + drawn.tokens)
        return self._with(after)

    def _with(self, response: Response) -> "Draft":
        """The draft of `response`, carried on through every token that needs no model."""
        tokens, ends = response.tokens, response.ends
        for segment in self.segments[len(ends) :]:
            if isinstance(segment, Free):
                break
            start = ends[-1] if ends else 0
            options = (segment.tokens,) if isinstance(segment, Forced) else segment.options
            while len(allowed := allowed_tokens(options, tokens[start:])) == 1:
                tokens += allowed
            if allowed:
                break
            ends += (len(tokens),)
        response = Response(tokens, response.drawn, ends, response.cut_off)
        return Draft(self.segments, self.codec, self.stop_tokens, response)

    def _count_until_tag(self, segment: Free, tokens: Sequence[int]) -> int:
        """How many of `tokens` come up to the tag. The device knows only stop tokens and limits."""
        recent = self.written[-len(segment.until) :] + tuple(tokens)
        if segment.until and segment.until[:-1] in self.codec.decode(recent):
            for count in range(1, len(tokens)):
                if self._reaches_tag(segment, self.written + tuple(tokens[:count])):
                    return count
        return len(tokens)

    def _reaches_tag(self, segment: Free, written: Tokens) -> bool:
        """Whether the last token of `written` completes the tag, but for its closing bracket.

        That bracket is left to be forced, as many tokenizers join it to the text that follows.
        """
        recent, stem = written[-len(segment.until) :], segment.until[:-1]
        now, before = (self.codec.decode(each).count(stem) for each in (recent, recent[:-1]))
        return now > before and not self._thinking(segment, written)

    def _thinking(self, segment: Free, written: Tokens) -> bool:
        if not self.codec.can_think:
            return False
        text = START_THINKING * segment.thinking + self.codec.decode(written)
        return text.rfind(START_THINKING) > text.rfind(END_THINKING)

    def _ended_if_due(self, segment: Free, response: Response, written: Tokens) -> Response:
        tokens = response.tokens
        stopped = tokens[-1] in self.stop_tokens
        tagged = bool(segment.until) and not stopped and self._reaches_tag(segment, written)
        if not (stopped or tagged or len(tokens) >= segment.limit):
            return response
        if segment.until and stopped:
            tokens = tokens[:-1] + self._closing(segment, written[:-1])
        elif segment.until:
            tokens += self._closing(segment, written)
        cut_off = response.cut_off or not (stopped or tagged)
        return Response(tokens, response.drawn, (*response.ends, len(tokens)), cut_off)

    def _closing(self, segment: Free, written: Tokens) -> Tokens:
        """What must follow `written` for it to end with the tag, outside any reasoning."""
        tag, text = segment.until, self.codec.decode(written[-len(segment.until) :])
        if self._thinking(segment, written):
            return self.codec.end_of_thinking + self.codec.encode(tag)
        if text.endswith(tag):
            return ()
        return self.codec.encode(tag[-1] if text.endswith(tag[:-1]) else tag)
