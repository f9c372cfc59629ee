"""Decoding's attention over pages where they lie, in plain XLA operations.

Each row's visible tokens are cut into blocks, and a loop works through the blocks of all rows, a
fixed number at a time. So the work follows the rows' own lengths, and no array's size does. The
products are written as sums, which the GPU compiler fuses with the gathers that feed them.
"""

import jax
import jax.numpy as jnp

from mage_jax.sampling.pages import SCRATCH_PAGE

_BLOCK_TOKENS = 256
_BLOCKS_AT_ONCE = 64
_MASKED = -1e30


@jax.jit
def attend(
    queries: jax.Array, cache: jax.Array, pages: jax.Array, starts: jax.Array, stops: jax.Array
) -> jax.Array:
    """softmax(q·kᵀ / √E)·v for one query in each row, over its tokens from `starts` to `stops`.

    Args:
      queries: [B, H, E].
      cache: [P, page size, 2·K, E], with keys and values interleaved by head.
      pages: [B, W] Each row's pages, in order.
      starts: [B] The first position that the row sees.
      stops: [B] One past the last. A row that sees nothing gets zeros.
    """
    rows, _, size = queries.shape
    page_size, kv_heads = cache.shape[1], cache.shape[2] // 2
    grouped = queries.reshape(rows, kv_heads, -1, size)
    tokens = cache.reshape(-1, kv_heads, 2, size)
    counts = -((starts - stops) // _BLOCK_TOKENS)
    ends = jnp.cumsum(counts)
    at_once = min(_BLOCKS_AT_ONCE, rows * -(-pages.shape[1] * page_size // _BLOCK_TOKENS))

    def read(slots: jax.Array, half: int) -> jax.Array:
        """[blocks, K, 1, tokens, E]."""
        where = slots[:, None], jnp.arange(kv_heads)[:, None], half
        return tokens.at[where].get(mode="promise_in_bounds")[:, :, None].astype(jnp.float32)

    def add_blocks(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        blocks = step * at_once + jnp.arange(at_once)
        row = jnp.minimum((blocks[:, None] >= ends).sum(axis=1), rows - 1)
        first = starts[row] + (blocks - (ends - counts)[row]) * _BLOCK_TOKENS
        positions = first[:, None] + jnp.arange(_BLOCK_TOKENS)
        seen = positions < stops[row, None]
        page = pages.at[row[:, None], positions // page_size].get(mode="clip")
        slots = jnp.where(seen, page, SCRATCH_PAGE) * page_size + positions % page_size
        slots, seen, asking = _kept(slots), _kept(seen)[:, None, None], _kept(grouped[row])

        scores = (read(slots, 0) * asking[..., None, :]).sum(axis=-1)  # [blocks, K, G, tokens]
        scores = jnp.where(seen, _kept(scores) * size**-0.5, _MASKED)
        top = scores.max(axis=-1)
        weights = _kept(jnp.exp(scores - top[..., None]).astype(cache.dtype))
        parts = _kept(_sum_tokens(read(slots, 1) * weights[..., None]).astype(cache.dtype))

        # Each block has its own softmax so far. These join those of a row's earlier blocks.
        best, total, mixed = state
        owned = ((row == jnp.arange(rows)[:, None]) & (blocks < ends[-1]))[..., None, None]
        new_best = jnp.maximum(best, jnp.where(owned, top, _MASKED).max(axis=1))
        shares = jnp.where(owned, jnp.exp(top - new_best[:, None]), 0)  # [B, blocks, K, G]
        kept = jnp.exp(best - new_best)
        return (
            new_best,
            kept * total + (shares * weights.sum(axis=-1, dtype=jnp.float32)).sum(axis=1),
            kept[..., None] * mixed + (shares[..., None] * parts).sum(axis=1),
        )

    heads = grouped.shape[:-1]
    start = jnp.full(heads, _MASKED), jnp.zeros(heads), jnp.zeros(grouped.shape)
    _, total, mixed = jax.lax.fori_loop(0, -(-ends[-1] // at_once), add_blocks, start)
    return (mixed / jnp.maximum(total, 1)[..., None]).reshape(queries.shape).astype(queries.dtype)


def _kept(array: jax.Array) -> jax.Array:
    """`array`, computed by itself and in row-major order.

    With its small inputs and its result held so, the compiler fuses a sum with its gather.
    """
    return jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)


def _sum_tokens(terms: jax.Array) -> jax.Array:
    """`terms.sum(axis=3)`. Written so, the GPU compiler would copy the values first."""
    window = (1, 1, 1, _BLOCK_TOKENS, 1)
    return jax.lax.reduce_window(terms, 0.0, jax.lax.add, window, window, "VALID")[:, :, :, 0]
