"""What a player asks of the sampler, and what it gets back."""

import dataclasses
import functools

Tokens = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Request:
    """Asks the sampler for up to `limit` tokens or, if there are `choices`, for one of those.

    Attributes:
      dictated: If set, the choice to make, so that the response tells how likely it is.
    """

    prompt: Tokens
    policy: str
    seed: int
    limit: int
    choices: tuple[Tokens, ...] = ()
    dictated: Tokens = ()


@dataclasses.dataclass(frozen=True)
class Response:
    """Sampled tokens, with the stop token if one came. A forced token has log-probability 0."""

    tokens: Tokens
    logprobs: tuple[float, ...]


@functools.lru_cache(maxsize=4096)
def allowed_tokens(choices: tuple[Tokens, ...], written: Tokens) -> Tokens:
    """The tokens that may follow `written`; none once it spells a whole choice.

    Sampler and learner both call this, so they restrict a token in the same way.
    """
    size = len(written)
    return tuple(sorted({c[size] for c in choices if len(c) > size and c[:size] == written}))
