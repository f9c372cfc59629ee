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


def draw(
    logits: jax.Array, uniforms: jax.Array, options: SamplingOptions
) -> tuple[jax.Array, jax.Array]:
    """For logits [..., V], an index [...] and its log-probability (at temperature 1 if greedy)."""
    greedy = options.temperature == 0
    logits = shape_logits(logits, options)
    logits -= logits.max(axis=-1, keepdims=True)
    weights = jnp.exp(logits)
    # Greedy decoding draws among the best alone, and takes the first of them.
    odds = jnp.where(greedy, logits == 0, weights)
    index = _invert(odds, jnp.where(greedy, 0, uniforms))
    return index, _take(logits, index) - jnp.log(weights.sum(axis=-1))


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


def _invert(weights: jax.Array, uniforms: jax.Array) -> jax.Array:
    """Finds the block and then the place in it, as a running sum over a vocabulary is slow."""
    size = min(_BLOCK, weights.shape[-1])
    padding = [(0, 0)] * uniforms.ndim + [(0, -weights.shape[-1] % size)]
    blocks = jnp.pad(weights, padding).reshape(*uniforms.shape, -1, size)
    sums = blocks.sum(axis=-1)
    block, rest = _search(sums, uniforms * sums.sum(axis=-1))
    inside = jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :]
    return block * size + _search(inside, rest)[0]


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
