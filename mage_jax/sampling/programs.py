"""The sampler's device programs. Prefill and decode are the same forward over different rows."""

import dataclasses
import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from mage_jax.models import attention, logits
from mage_jax.models.decoder import Attend, Decoder, Variables
from mage_jax.sampling.cache import (
    Queries,
    attend_gathered,
    attend_paged,
    attend_piecewise,
    cache_layout,
)
from mage_jax.sampling.drawing import Draws, SamplingOptions, draw, shape_logits
from mage_jax.sampling.shapes import SamplerShapes
from mage_jax.tokens.requests import Tokens


@dataclasses.dataclass(frozen=True)
class SamplerSpec:
    """What the programs are compiled for. `attention` is the config field `model.attention`."""

    decoder: Decoder
    shapes: SamplerShapes
    attention: str
    stop_tokens: Tokens


@flax.struct.dataclass
class Decoding:
    """Rows in mid-response, whose `queries` are their latest tokens."""

    queries: Queries
    budget: jax.Array  # [B, T] How many tokens to add in this call, at most; 0 for padding.
    uniforms: jax.Array  # [round tokens, B, T]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    spec: SamplerSpec, variables: Variables, cache: jax.Array, rows: Queries
) -> tuple[jax.Array, jax.Array]:
    """Computes `rows` into the cache. Returns their hidden states [B, T, D] and the cache."""
    backend = attention.choose_backend(spec.attention, spec.decoder.mesh)
    return _forward(spec, variables, cache, rows, _over_copies(spec, rows, backend))


@functools.partial(jax.jit, static_argnums=0)
def draw_open(
    spec: SamplerSpec,
    variables: Variables,
    hidden: jax.Array,
    writable: jax.Array,
    uniforms: jax.Array,
    options: SamplingOptions,
    sources: jax.Array | None = None,
) -> Draws:
    """A `writable` token for each of `uniforms`, at the hidden state that is its source."""
    head = spec.decoder.head(variables)
    scores = logits.open_logits(hidden, head, writable, head_first=spec.shapes.unstacked)
    return draw(scores, uniforms, options, sources)


@functools.partial(jax.jit, static_argnums=0)
def draw_choice(
    spec: SamplerSpec,
    variables: Variables,
    hidden: jax.Array,
    allowed: jax.Array,
    uniforms: jax.Array,
    options: SamplingOptions,
    sources: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """For each draw an index into its row of `allowed` [N, C], and the rows' log-probabilities."""
    scores = logits.choice_logits(hidden, spec.decoder.head(variables), allowed)
    index = draw(scores, uniforms, options, sources).index
    return index, jax.nn.log_softmax(shape_logits(scores, options))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    spec: SamplerSpec,
    variables: Variables,
    cache: jax.Array,
    rows: Decoding,
    writable: jax.Array,
    options: SamplingOptions,
) -> tuple[Draws, jax.Array]:
    """Adds tokens until every row has stopped or used its budget, without leaving the device.

    Returns the draws [round tokens, B, T], whose index is −1 once a row is done, and the cache.
    """

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, latest, active, draws, cache = carry
        queries = dataclasses.replace(
            rows.queries,
            tokens=latest,
            positions=rows.queries.positions + step,
            nodes=jnp.where(active, rows.queries.nodes + step, -1),
        )
        if spec.shapes.paged_kernel:
            attend = attend_paged(queries, spec.shapes, spec.decoder)
        else:
            attend = _over_copies(spec, queries, attention.plain)
        hidden, cache = _forward(spec, variables, cache, queries, attend)
        new = draw_open(spec, variables, hidden, writable, rows.uniforms[step], options)
        kept = dataclasses.replace(new, index=jnp.where(active, new.index, -1))
        draws = jax.tree.map(lambda all_, one: all_.at[step].set(one), draws, kept)
        stopped = jnp.isin(new.index, jnp.array(spec.stop_tokens, jnp.int32))
        active &= ~stopped & (step + 1 < rows.budget)
        return step + 1, new.index, active, draws, cache

    zeros = jnp.zeros(rows.uniforms.shape)
    draws = Draws(jnp.full(zeros.shape, -1), zeros, zeros, zeros)
    start = (0, rows.queries.tokens, rows.budget > 0, draws, cache)
    *_, draws, cache = jax.lax.while_loop(lambda carry: carry[2].any(), advance, start)
    return draws, cache


def _over_copies(spec: SamplerSpec, rows: Queries, backend: attention.Backend) -> Attend:
    if spec.shapes.piecewise:
        return attend_piecewise(rows, spec.shapes, spec.decoder, backend)
    return attend_gathered(rows, spec.shapes, spec.decoder, backend)


def _forward(
    spec: SamplerSpec, variables: Variables, cache: jax.Array, rows: Queries, attend: Attend
) -> tuple[jax.Array, jax.Array]:
    hidden, cache = spec.decoder.run(variables, rows.tokens, rows.positions, attend, cache)
    where = cache_layout(spec.decoder, spec.shapes).sharding
    return hidden, jax.lax.with_sharding_constraint(cache, where)
