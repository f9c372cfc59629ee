"""Draws a token from logits by inverting their distribution at a given uniform number.

That takes one random number a token rather than one a logit, and it ties a sample to its request's
seed alone, whatever else is in the batch.
"""

import flax.struct
import jax
import jax.numpy as jnp

from mage_jax.models.logits import FORBIDDEN

_BLOCK = 128


@flax.struct.dataclass
class SamplingOptions:
    """How to draw. Temperature 0 is greedy; `top_k` 0 and `top_p` 1 cut nothing."""

    temperature: float
    top_k: int = flax.struct.field(pytree_node=False, default=0)
    top_p: float = flax.struct.field(pytree_node=False, default=1.0)


@flax.struct.dataclass
class Draws:
    """Drawn tokens. Every uniform number from `low` up to `high` would have drawn the same."""

    index: jax.Array
    logprob: jax.Array  # At temperature 1 if greedy.
    low: jax.Array
    high: jax.Array


def draw(
    logits: jax.Array,
    uniforms: jax.Array,
    options: SamplingOptions,
    sources: jax.Array | None = None,
) -> Draws:
    """One draw for each of `uniforms`.

    Args:
      logits: [..., V].
      uniforms: [...], or with `sources` [R].
      sources: [R] For each draw, its row of `logits` [N, V], so that many draws can share one.
    """

    def each(values: jax.Array) -> jax.Array:
        return values if sources is None else values[sources]

    def pick(values: jax.Array, index: jax.Array) -> jax.Array:
        """For values [..., K, C], row `index` of each draw's own."""
        if sources is None:
            return jnp.take_along_axis(values, index[..., None, None], axis=-2)[..., 0, :]
        return values[sources, index]

    greedy = options.temperature == 0
    logits = shape_logits(logits, options)
    logits -= logits.max(axis=-1, keepdims=True)
    weights = jnp.exp(logits)
    total = each(weights.sum(axis=-1))
    # Greedy decoding draws among the best alone, and takes the first of them.
    blocks = _in_blocks(jnp.where(greedy, logits == 0, weights))
    # Finding the block and then the place in it spares a slow running sum over the vocabulary.
    sums = each(blocks.sum(axis=-1))
    block, rest = _search(sums, jnp.where(greedy, 0, uniforms) * sums.sum(axis=-1))
    place, rest = _search(pick(blocks, block), rest)
    index = block * blocks.shape[-1] + place
    logprob = pick(logits[..., None], index)[..., 0] - jnp.log(total)
    low = uniforms - rest / total
    bounds = (jnp.where(greedy, 0, low), jnp.where(greedy, 1, low + jnp.exp(logprob)))
    return Draws(index, logprob, *bounds)


def shape_logits(logits: jax.Array, options: SamplingOptions) -> jax.Array:
    """Applies the temperature, then top-k, then top-p."""
    logits /= jnp.where(options.temperature == 0, 1, options.temperature)
    if not options.top_k and options.top_p == 1:
        return logits
    best, _ = jax.lax.top_k(logits, min(options.top_k or logits.shape[-1], logits.shape[-1]))
    chances = jax.nn.softmax(best)
    kept = jnp.cumsum(chances, axis=-1) - chances < options.top_p
    floor = jnp.where(kept, best, jnp.inf).min(axis=-1, keepdims=True)
    return jnp.where(logits >= floor, logits, FORBIDDEN)


def _in_blocks(weights: jax.Array) -> jax.Array:
    size = min(_BLOCK, weights.shape[-1])
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % size)]
    return jnp.pad(weights, padding).reshape(*weights.shape[:-1], -1, size)


def _search(weights: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The entry that holds `target`, and how far into it. Rounding never picks a weight of 0."""
    before = jnp.cumsum(weights, axis=-1) - weights
    possible = weights > 0
    reached = possible & (before <= target[..., None])
    last = jnp.where(reached, jnp.arange(weights.shape[-1]), 0).max(axis=-1)
    index = jnp.maximum(last, possible.argmax(axis=-1))
    return index, target - _take(before, index)


def _take(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, index[..., None], axis=-1)[..., 0]
