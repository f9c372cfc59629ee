"""What is asked of the sampler, what it gives back, and a response in the making."""

import dataclasses
import functools
from typing import Any, NamedTuple

from mage_jax.seeds import Seed

Tokens = tuple[int, ...]


class SamplingOptions(NamedTuple):
    """How to draw. Temperature 0 is greedy. On a device, each may be an array with one a row."""

    temperature: Any
    top_k: Any = None
    top_p: Any = None


@dataclasses.dataclass(frozen=True)
class Free:
    """Text of the model's own, drawn from the whole vocabulary.

    Attributes:
      limit: The length of the response at which this segment is cut off.
      until: The tag that ends the segment. If the model stops or is cut off before it has written
        the tag outside its reasoning, the tag is written for it. Without one, the segment ends
        with a stop token.
      thinking: Whether the segment starts inside a `<think>` block.
      stop: Texts that end it as a stop token would, once it has written one outside its reasoning.
    """

    limit: int
    until: str = ""
    thinking: bool = False
    stop: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # See `lookahead.digest`.


@dataclasses.dataclass(frozen=True)
class Forced:
    """Tokens that are written for the model, and never trained on."""

    tokens: Tokens


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of `options`, of which none is a prefix of another.

    Attributes:
      dictated: If set, the option to take, so that the response tells how likely it is.
    """

    options: tuple[Tokens, ...]
    dictated: Tokens = ()


Segment = Free | Forced | Choice


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Tokens that the model drew one after another, the first at place `start` of its response.

    The last may be a stop token that the response leaves out, because a tag took its place.

    Attributes:
      allowed: For a token of a choice, the tokens that it was drawn among.
      staleness: How many training steps have changed the weights since then.
    """

    start: int
    tokens: Tokens
    logprobs: tuple[float, ...]
    allowed: Tokens = ()
    staleness: int = 0


@dataclasses.dataclass(frozen=True)
class Response:
    """The answer to a `Request`. The learner trains on `drawn`, and only reads the rest.

    Attributes:
      ends: For each finished segment, the length of the response at its end.
      cut_off: Whether a free segment reached its limit.
    """

    tokens: Tokens = ()
    drawn: tuple[Drawn, ...] = ()
    ends: tuple[int, ...] = ()
    cut_off: bool = False

    def segment(self, index: int) -> Tokens:
        """The tokens of segment number `index`, or so far of the one that is being written."""
        bounds = (0, *self.ends, len(self.tokens))
        return self.tokens[bounds[index] : bounds[index + 1]]

    @property
    def logprob(self) -> float:
        return sum(sum(drawn.logprobs) for drawn in self.drawn)


@dataclasses.dataclass(frozen=True)
class Request:
    """Asks `policy` to go on from `prompt` with each of `segments` in turn.

    Attributes:
      begun: The start of the response, if an earlier step drew one.
      options: In place of the sampler's own.
    """

    prompt: Tokens
    policy: str
    seed: Seed
    segments: tuple[Segment, ...]
    begun: Response | None = None
    options: SamplingOptions | None = None


def given_response(tokens: Tokens) -> Response:
    """A response that did not come from the sampler, with every token to be trained on."""
    return Response(tokens, (Drawn(0, tokens, (0.0,) * len(tokens)),), (len(tokens),))


@functools.lru_cache(maxsize=4096)
def allowed_tokens(options: tuple[Tokens, ...], written: Tokens) -> Tokens:
    """The tokens that may follow `written`; none once it spells a whole option."""
    size = len(written)
    return tuple(sorted({o[size] for o in options if len(o) > size and o[:size] == written}))
