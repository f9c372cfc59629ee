"""Holds a reply's tool calls to their grammar, without slowing the sampler down.

The model writes freely. At the first token that breaks the grammar, it draws again among those
that fit, and goes on. Where few fit, that gives each the probability that a mask would. Both draws
are the model's own, so both are trained on.
"""

import dataclasses
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from mage_jax import seeds
from mage_jax.errors import UserError
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Choice, Drawn, Free, Request, Response, Tokens
from mage_jax.tokens.template import END_THINKING, START_THINKING
from mage_jax.tools import parameters_of

Sample = Callable[[Request], Awaitable[Response]]
_TOKENS_AHEAD = 8  # Once a call has gone astray, so little is drawn in vain at its next fault.
_MOST_OPTIONS = 64


async def draw_guided(
    sample: Sample, request: Request, codec: Codec, tools: tuple[str, ...], must_call: bool
) -> Response:
    """The response to `request`, which asks for free text, with every call fitting `tools`."""
    (free,) = request.segments
    assert isinstance(free, Free)
    guide, drawn = _Guide(codec, tools, free.thinking), list[Drawn]()
    if must_call:
        guide.open_call()

    async def go_on(segment: Free | Choice) -> Response:
        at = len(guide.tokens)
        seed = seeds.derive(int(request.seed), at, isinstance(segment, Free)) if drawn else None
        prompt = request.prompt + guide.tokens
        return await sample(Request(prompt, request.policy, seed or request.seed, (segment,)))

    has_ended = False
    while (room := free.limit - len(guide.tokens)) > 0 and not has_ended:
        start, limit = len(guide.tokens), min(room, _TOKENS_AHEAD) if guide.is_astray else room
        thinking = free.thinking and not start
        response = await go_on(dataclasses.replace(free, limit=limit, thinking=thinking))
        taken = guide.take(response.tokens)
        drawn += _placed(response, start, taken + 1)
        has_ended = taken == len(response.tokens) and not response.cut_off
        if taken < len(response.tokens):
            options = guide.options()
            if len(options) > 1:
                response = await go_on(Choice(options))
                drawn += _placed(response, len(guide.tokens), 1)
            guide.take((response.tokens if len(options) > 1 else options[0])[: room - taken])
    return Response(guide.tokens, tuple(drawn), (len(guide.tokens),), not has_ended)


def _placed(response: Response, start: int, count: int) -> list[Drawn]:
    """The first `count` draws of `response`, as part of a longer one in which it is at `start`."""
    return [
        dataclasses.replace(
            each,
            start=start + each.start,
            tokens=each.tokens[: count - each.start],
            logprobs=each.logprobs[: count - each.start],
        )
        for each in response.drawn
        if each.start < count
    ]


class _Guide:
    """Follows a reply token by token, through the grammar wherever it is inside a call."""

    def __init__(self, codec: Codec, tools: tuple[str, ...], thinking: bool) -> None:
        self._codec, self._tools = codec, tools
        self._opened = START_THINKING * thinking
        self._matcher: Any = None
        self._read = 0  # The characters in which no call is still to open.
        self.tokens: Tokens = ()
        self.is_astray = False  # Whether the call that is open has broken the grammar.

    def open_call(self) -> None:
        """Writes for the model all that comes before the body of a call."""
        codec = self._codec
        self.tokens = codec.end_of_thinking * bool(self._opened) + codec.opening_of_call
        self._matcher = _matcher(codec, self._tools).deep_copy()

    def take(self, tokens: Tokens) -> int:
        """Appends `tokens` up to the first that does not fit, and returns how many that is."""
        for count, token in enumerate(tokens):
            if self._matcher and not self._matcher.try_consume_tokens([token]):
                self.is_astray = True
                return count
            self.tokens += (token,)
            if not self._matcher:
                self._open_if_due()
            elif self._matcher.is_accepting():
                self._matcher, self._read = None, len(self._codec.decode(self.tokens))
                self.is_astray = False
        return len(tokens)

    def options(self) -> tuple[Tokens, ...]:
        """The first of the tokens that fit next. Inside a text, where most do, only its end."""
        bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        fitting = np.flatnonzero(bias[: self._codec.size]).tolist()
        ending = self._codec.encode(self._codec.calls.end_of_text)
        if len(fitting) > _MOST_OPTIONS and self._matcher.validate_tokens(ending) == len(ending):
            return (ending,)
        if not fitting:
            raise UserError("The model's tokenizer cannot spell a call that fits its tools.")
        return tuple((token,) for token in fitting[:_MOST_OPTIONS])

    def _open_if_due(self) -> None:
        text = self._codec.decode(self.tokens)
        found = self._codec.calls.opening.search(text, self._read)
        thought = self._opened + text
        if found and thought.rfind(START_THINKING) > thought.rfind(END_THINKING):
            self._read = len(text)
        elif found:
            self._matcher = _matcher(self._codec, self._tools).deep_copy()
            self._matcher.try_consume_tokens(list(self._codec.encode(text[found.end() :])))


@functools.lru_cache(maxsize=256)
def _matcher(codec: Codec, tools: tuple[str, ...]) -> Any:
    import llguidance

    grammar = codec.calls.grammar(parameters_of(tools))
    matcher = llguidance.LLMatcher(_vocabulary(codec), grammar, log_level=0)
    if matcher.is_error():
        raise UserError(f"rollout.guided cannot follow these tools: {matcher.get_error():.300}")
    return matcher


@functools.cache
def _vocabulary(codec: Codec) -> Any:
    import llguidance

    spec, stop = json.loads(codec.chat.tokenizer), codec.stop_tokens[0]
    if spec["decoder"] == {"type": "Fuse"}:  # The tiny model's, whose pieces are plain text.
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(codec)))
    return llguidance.LLTokenizer(codec.chat.tokenizer, eos_token=stop)


class _Pieces:
    """A tokenizer as llguidance takes one that it does not know."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self.eos_token_id, self.bos_token_id = codec, codec.stop_tokens[0], None
        self.special_token_ids = sorted(
            set(range(codec.size)) - set(codec.text_tokens()) | set(codec.stop_tokens)
        )
        self.tokens = [(codec.decode([each]) or "<end>").encode() for each in range(codec.size)]

    def __call__(self, text: bytes) -> list[int]:
        return list(self._codec.encode(text.decode(errors="replace")))
