"""Decoding's attention on a CPU, over keys and values where they lie.

A matrix product needs its factors copied out of the cache first. Here the products are written as
sums, in the forms that XLA fuses with the gathers that feed them. It hands a plain `sum` to a
library instead, along with the arithmetic before it, and so would copy after all.
"""

import jax
import jax.numpy as jnp

MOST_GROUPED_HEADS = 4  # With more query heads to a KV head, a copy and a product cost less.
_RUN_TOKENS = 16
_MASKED = -1e30


@jax.jit
def attend(
    queries: jax.Array, cache: jax.Array, starts: jax.Array, context: jax.Array, mask: jax.Array
) -> jax.Array:
    """softmax(q·kᵀ / √E)·v for one query in each row.

    Args:
      queries: [B, H, E].
      cache: [N, E] Every key and value.
      starts: [2·K] Where each head's keys start in the cache, and then each head's values.
      context: [B, S] Each token's place from those starts.
      mask: [B, S] The tokens that the row's query sees.
    """
    # XLA would fuse in the queries' rotation too, and so take its sines once for every key. On a
    # CPU it fuses across an optimisation barrier, but never into a branch.
    inputs = (queries, cache, starts, context, mask)
    return jax.lax.cond(mask.any(), _attend, lambda *_: jnp.zeros_like(queries), *inputs)


def _attend(
    queries: jax.Array, cache: jax.Array, starts: jax.Array, context: jax.Array, mask: jax.Array
) -> jax.Array:
    rows, _, size = queries.shape
    padding = [(0, 0), (0, -mask.shape[1] % _RUN_TOKENS)]
    context, mask = jnp.pad(context, padding), jnp.pad(mask, padding)
    keys, values = jnp.split(starts[:, None] + context[:, None], 2, axis=1)
    grouped = queries.reshape(rows, keys.shape[1], -1, size) * size**-0.5
    weights = jax.nn.softmax(_scores(cache, grouped, keys, mask), axis=2)
    return _mix(cache, weights, values, mask).reshape(queries.shape)


def _scores(cache: jax.Array, queries: jax.Array, places: jax.Array, mask: jax.Array) -> jax.Array:
    """[B, K, S, G], for queries [B, K, G, E] and the places [B, K, S] of their keys."""
    terms = _read(cache, places, queries.shape[2]) * queries[:, :, None]
    # Reducing the mask beside the terms keeps the sum in XLA's own code.
    seen = jnp.broadcast_to(mask[:, None, :, None, None], terms.shape)
    scores, seen = jax.lax.reduce(
        (terms, seen), (0.0, False), lambda a, b: (a[0] + b[0], a[1] | b[1]), (4,)
    )
    return jnp.where(seen, scores, _MASKED)


def _mix(cache: jax.Array, weights: jax.Array, places: jax.Array, mask: jax.Array) -> jax.Array:
    """[B, K, G, E], for weights [B, K, S, G] and the places [B, K, S] of their values."""
    rows, kv_heads, _, group = weights.shape
    weights = weights.reshape(rows, kv_heads, -1, _RUN_TOKENS, group)
    places = places.reshape(weights.shape[:-1])
    runs = sum(
        _read(cache, places[..., token], group) * weights[..., token, :, None]
        for token in range(_RUN_TOKENS)
    )
    # Masking the runs keeps their terms in XLA's own code.
    seen = mask.reshape(rows, 1, -1, _RUN_TOKENS).any(axis=-1)
    return jnp.where(seen[..., None, None], runs, 0).sum(axis=2)


def _read(cache: jax.Array, places: jax.Array, group: int) -> jax.Array:
    """[..., G, E] The vectors, once for each query head. XLA fuses no gather that is broadcast."""
    repeated = jnp.broadcast_to(places[..., None], (*places.shape, group))
    return cache.at[repeated].get(mode="promise_in_bounds")
