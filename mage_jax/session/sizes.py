"""Works out the lengths that a config leaves open: what to start with, and what never to exceed."""

import dataclasses
import math
from collections.abc import Sequence

from mage_jax.config.settings import ASSUMED_PROMPT_TOKENS, Settings
from mage_jax.devices import hosts, memory
from mage_jax.errors import UserError
from mage_jax.models.architecture import Architecture
from mage_jax.rollout.rehearsal import Lengths

_MOST_EXPECTED_TOKENS = 2048  # Random play can last far longer than a model's ever will.
_MULTIPLE = 32  # So that games of nearly one size share their compiled programs.


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Lengths in tokens.

    Attributes:
      expected_sequence: A prompt and its reply, as the cache and the rows first allow for them.
      longest_prompt: Beyond this, a prompt loses its oldest memory.
      longest_trained_prompt: The same for one that must also fit a row of the learner.
      longest_row: The most that such a row can hold.
    """

    expected_sequence: int
    longest_prompt: int
    longest_trained_prompt: int
    longest_row: int


def work_out(
    settings: Settings, shape: Architecture, rehearsed: Sequence[Lengths], training: bool
) -> Sizes:
    """The sizes for games of these `rehearsed` lengths, or with none, for any game."""
    rollout, row_tokens = settings.rollout, settings.learner.row_tokens if training else 0
    likely_reply = max((each.reply for each in rehearsed), default=rollout.longest_reply)
    reply = rollout.longest_reply if rollout.response_tokens else likely_reply
    prompt = rollout.prompt_tokens or max((each.least_prompt for each in rehearsed), default=1)
    least = prompt + reply
    if least > shape.max_positions:
        raise UserError(
            f"rollout.prompt_tokens and rollout.response_tokens come to {least}, but the model"
            f" reads at most {shape.max_positions} tokens."
        )
    stated = {
        "learner.row_tokens": row_tokens,
        "sampler.cache_tokens": settings.sampler.cache_tokens,
    }
    for name, limit in stated.items():
        if 0 < limit < least:
            raise UserError(
                f"{name} is {limit}, but one prompt and response can take {least}. Raise it, or"
                " set it to 0."
            )

    row = max(least, row_tokens or memory.most_row_tokens(settings, shape))
    cache = settings.sampler.cache_tokens or memory.most_cache_tokens(settings, shape)
    cache //= settings.sampler.replicas or memory.most_replicas()
    if training:  # Hosts may differ in their memory, and must not in their shapes.
        row, cache = map(min, zip(*hosts.all_gather((row, cache)), strict=True))
    if rollout.prompt_tokens:
        return Sizes(least, prompt, prompt, row)
    played = min(shape.max_positions, max(least, cache))
    trained = min(played, row) if training else played
    expected = max((each.prompt for each in rehearsed), default=ASSUMED_PROMPT_TOKENS)
    expected = min(expected, _MOST_EXPECTED_TOKENS) + likely_reply
    expected = math.ceil(expected / _MULTIPLE) * _MULTIPLE
    return Sizes(
        expected_sequence=min(expected, trained),
        longest_prompt=played - reply,
        longest_trained_prompt=trained - reply,
        longest_row=trained,
    )
