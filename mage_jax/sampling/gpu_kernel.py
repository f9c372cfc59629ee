"""Decoding's attention over pages where they lie, as one Triton kernel.

It is flash decoding: each row's tokens are split among several programs, whose softmaxes are then
joined. Only a JAX that has Pallas's Triton back end can import this module.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import triton

_BLOCK_TOKENS = 64
_LEAST_DOT_ROWS = 16
_PROGRAMS, _MOST_SPLITS = 1024, 16  # Enough programs to fill a large card.
_MASKED = -1e30


@functools.partial(jax.jit, static_argnames="interpret")
def attend(
    queries: jax.Array,
    cache: jax.Array,
    pages: jax.Array,
    starts: jax.Array,
    stops: jax.Array,
    interpret: bool = False,
) -> jax.Array:
    """The same as `gpu_loop.attend`, for a head size that is a power of two from 16."""
    rows, _, size = queries.shape
    kv_heads = cache.shape[2] // 2
    grouped = queries.reshape(rows, kv_heads, -1, size)
    splits = max(1, min(_PROGRAMS // (rows * kv_heads), _MOST_SPLITS))
    heads = (rows, kv_heads, splits, grouped.shape[2])
    mixed, log_total = pallas.pallas_call(
        functools.partial(_kernel, page_size=cache.shape[1]),
        grid=heads[:3],
        out_shape=[jax.ShapeDtypeStruct(each, jnp.float32) for each in ((*heads, size), heads)],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="paged_decode",
    )(grouped, cache.reshape(-1, *cache.shape[2:]), pages, starts, stops)
    shares = jax.nn.softmax(log_total, axis=2)
    return (shares[..., None] * mixed).sum(axis=2).reshape(queries.shape).astype(queries.dtype)


def _kernel(*refs: Any, page_size: int) -> None:
    """One split of one KV head of one row. It loads no token outside the row's range."""
    queries, tokens, pages, starts, stops, mixed_out, log_total_out = refs
    row, head, split = (pallas.program_id(axis) for axis in range(3))
    group, size = queries.shape[2:]
    members = jnp.arange(max(_LEAST_DOT_ROWS, pallas.next_power_of_2(group)))
    real = members < group
    block_of_heads = (members[:, None], columns := jnp.arange(size)[None])
    asking = triton.load(queries.at[row, head, *block_of_heads], mask=real[:, None], other=0)

    share = pallas.cdiv(stops[row] - starts[row], mixed_out.shape[2] * _BLOCK_TOKENS)
    first = starts[row] + split * share * _BLOCK_TOKENS
    stop = jnp.minimum(first + share * _BLOCK_TOKENS, stops[row])

    def add_block(block: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        best, total, mixed = state
        positions = first + block * _BLOCK_TOKENS + jnp.arange(_BLOCK_TOKENS)
        seen = positions < stop
        page = triton.load(pages.at[row, jax.lax.div(positions, page_size)], mask=seen, other=0)
        slots = (page * page_size + jax.lax.rem(positions, page_size))[:, None]
        keys, values = (
            triton.load(tokens.at[slots, 2 * head + half, columns], mask=seen[:, None], other=0)
            for half in (0, 1)
        )
        scores = jnp.where(seen[None], _dot(asking, keys.T) * size**-0.5, _MASKED)
        new_best = jnp.maximum(best, scores.max(axis=1))
        weights, kept = jnp.exp(scores - new_best[:, None]), jnp.exp(best - new_best)
        mixed = kept[:, None] * mixed + _dot(weights.astype(values.dtype), values)
        return new_best, kept * total + weights.sum(axis=1), mixed

    start = jnp.full(members.shape, _MASKED), jnp.zeros(members.shape), jnp.zeros(asking.shape)
    blocks = pallas.cdiv(jnp.maximum(stop - first, 0), _BLOCK_TOKENS)
    best, total, mixed = jax.lax.fori_loop(0, blocks, add_block, start)
    total = jnp.maximum(total, 1)  # The best score adds 1, so only an empty split is changed.
    triton.store(
        mixed_out.at[row, head, split, *block_of_heads], mixed / total[:, None], mask=real[:, None]
    )
    triton.store(log_total_out.at[row, head, split, members], best + jnp.log(total), mask=real)


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)
