"""Decoding's attention over pages where they lie, in plain XLA operations.

Each row's visible tokens are cut into blocks, and a loop works through the blocks of all rows, a
fixed number at a time. So the work follows the rows' own lengths, and no array's size does. The
products are written as sums, which the GPU compiler fuses with the gathers that feed them.
"""

import jax
import jax.numpy as jnp

from mage_jax.sampling.pages import SCRATCH_PAGE

_BLOCK_TOKENS = 128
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
    grouped = queries.reshape(rows, kv_heads, -1, size).astype(jnp.float32) * size**-0.5
    tokens = cache.reshape(-1, kv_heads, 2, size)
    counts = -((starts - stops) // _BLOCK_TOKENS)
    ends = jnp.cumsum(counts)

    def read(slots: jax.Array, half: int) -> jax.Array:
        """[blocks, K, 1, tokens, E]."""
        where = slots[:, None], jnp.arange(kv_heads)[:, None], half
        return tokens.at[where].get(mode="promise_in_bounds")[:, :, None].astype(jnp.float32)

    def add_blocks(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        blocks = step * _BLOCKS_AT_ONCE + jnp.arange(_BLOCKS_AT_ONCE)
        row = jnp.minimum((blocks[:, None] >= ends).sum(axis=1), rows - 1)
        first = starts[row] + (blocks - (ends - counts)[row]) * _BLOCK_TOKENS
        positions = first[:, None] + jnp.arange(_BLOCK_TOKENS)
        seen = positions < stops[row, None]
        page = pages.at[row[:, None], positions // page_size].get(mode="clip")
        slots = jnp.where(seen, page, SCRATCH_PAGE) * page_size + positions % page_size
        # The compiler fuses a gather only if its indices are cheap, so they are computed apart.
        slots, seen, asking = jax.lax.optimization_barrier(
            (slots, seen[:, None, None], grouped[row])
        )

        scores = (read(slots, 0) * asking[..., None, :]).sum(axis=-1)  # [blocks, K, G, tokens]
        scores = jnp.where(seen, scores, _MASKED)
        owned = (row == jnp.arange(rows)[:, None])[..., None, None]
        best, total, mixed = state
        new_best = jnp.maximum(best, jnp.where(owned, scores.max(axis=-1), _MASKED).max(axis=1))
        weights = jnp.where(seen, jnp.exp(scores - new_best[row, ..., None]), 0)
        parts = _sum_tokens(read(slots, 1) * weights[..., None])
        kept = jnp.exp(best - new_best)
        return (
            new_best,
            kept * total + jnp.where(owned, weights.sum(axis=-1), 0).sum(axis=1),
            kept[..., None] * mixed + jnp.where(owned[..., None], parts, 0).sum(axis=1),
        )

    heads = grouped.shape[:-1]
    start = jnp.full(heads, _MASKED), jnp.zeros(heads), jnp.zeros(grouped.shape)
    _, total, mixed = jax.lax.fori_loop(0, -(-ends[-1] // _BLOCKS_AT_ONCE), add_blocks, start)
    return (mixed / jnp.maximum(total, 1)[..., None]).reshape(queries.shape).astype(queries.dtype)


def _sum_tokens(terms: jax.Array) -> jax.Array:
    """`terms.sum(axis=3)`. Written so, the GPU compiler would copy the values first."""
    window = (1, 1, 1, _BLOCK_TOKENS, 1)
    return jax.lax.reduce_window(terms, 0.0, jax.lax.add, window, window, "VALID")[:, :, :, 0]
