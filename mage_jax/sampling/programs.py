"""The sampler's device programs. Prefill and decode are the same forward over different rows."""

import dataclasses
import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mage_jax.models import attention, logits
from mage_jax.models.decoder import Attend, Decoder, Variables
from mage_jax.sampling.cache import CacheBackend, Queries
from mage_jax.sampling.drawing import Draws, SamplingOptions, draw, shape_logits
from mage_jax.sampling.shapes import SamplerShapes
from mage_jax.tokens.requests import Tokens

# The GPU compiler would join the matrices that one input meets, by copying them for every token.
_NO_JOINED_WEIGHTS = {"xla_gpu_dot_merger_threshold_mb": 0}


@dataclasses.dataclass(frozen=True)
class SamplerSpec:
    """What the programs are compiled for.

    Attributes:
      decoder: On the mesh of the host's first replica.
      attention: Prefill's, as `attention.choose_backend` takes it.
      other_meshes: Those of the host's other replicas.
    """

    decoder: Decoder
    shapes: SamplerShapes
    attention: str
    stop_tokens: Tokens
    backend: CacheBackend
    other_meshes: tuple[Mesh, ...] = ()

    @property
    def cache_layout(self) -> jax.ShapeDtypeStruct:
        return self.backend.layout(self.decoder, self.shapes)

    @property
    def replicas(self) -> list["SamplerSpec"]:
        """The spec of each replica by itself."""
        decoders = [self.decoder, *(self.decoder.clone(mesh=mesh) for mesh in self.other_meshes)]
        return [dataclasses.replace(self, decoder=each, other_meshes=()) for each in decoders]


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
    attend = spec.backend.prefill(spec.decoder, spec.shapes, rows, backend)
    return _forward(spec, variables, cache, rows, attend)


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
    scores = spec.backend.open_logits(hidden, spec.decoder.head(variables), writable)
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


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2, compiler_options=_NO_JOINED_WEIGHTS)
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
        attend = spec.backend.decode(spec.decoder, spec.shapes, queries)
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


def _forward(
    spec: SamplerSpec, variables: Variables, cache: jax.Array, rows: Queries, attend: Attend
) -> tuple[jax.Array, jax.Array]:
    hidden, cache = spec.decoder.run(variables, rows.tokens, rows.positions, attend, cache)
    return hidden, jax.lax.with_sharding_constraint(cache, spec.cache_layout.sharding)
