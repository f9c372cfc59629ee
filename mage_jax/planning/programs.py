"""Lowers the real update, prefill and decode programs at their largest shapes, without weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from mage_jax.learning import packing, update
from mage_jax.learning.batch import Batch, Targets
from mage_jax.learning.gradient import Constants
from mage_jax.models import sharding, weights
from mage_jax.models.decoder import Decoder, Variables
from mage_jax.runs.placement import Placement
from mage_jax.sampling import programs
from mage_jax.sampling.cache import Queries, cache_layout
from mage_jax.sampling.drawing import Drawing
from mage_jax.settings import Settings

_CHOICE_WIDTH = 16


def lower_all(settings: Settings, placement: Placement) -> dict[str, jax.stages.Lowered]:
    return {
        "update": lower_update(settings, placement),
        "prefill": lower_prefill(placement.engine),
        "decode": lower_decode(placement.engine),
        "weight copy": placement.recast("params").lower(_copied_params(placement)),
    }


def _copied_params(placement: Placement) -> Any:
    """The largest tree that goes to the sampler: the trained weights, or an adapter's base."""
    decoder = placement.objective.decoder
    return weights.layout(decoder, "params", decoder.dtype if decoder.lora_rank else jnp.float32)


def constants_layout(placement: Placement) -> Constants:
    objective, decoder = placement.objective, placement.objective.decoder
    starting = (
        weights.layout(decoder, "params", decoder.dtype) if objective.needs_starting else None
    )
    return Constants(starting, _replicated(decoder, bool, decoder.architecture.vocabulary))


def policy_layout(decoder: Decoder) -> Variables:
    collections = ["params"] + ["adapter"] * bool(decoder.lora_rank)
    return {name: weights.layout(decoder, name, decoder.dtype) for name in collections}


def lower_update(settings: Settings, placement: Placement) -> jax.stages.Lowered:
    objective, rows, rollout = placement.objective, placement.rows, settings.rollout
    turns = (
        settings.learner.minibatch_turns or rollout.groups * rollout.group_size * rollout.episodes
    )
    leading = (
        packing.microbatch_bucket(
            math.ceil((settings.learner.minibatch_rows or turns) / rows.rows)
        ),
        rows.rows,
    )

    def array(dtype: Any, *shape: int) -> Any:
        plain = jax.ShapeDtypeStruct(shape, dtype)
        return plain.update(sharding=update.batch_sharding(plain, objective.decoder.mesh))

    def targets(choosing: bool) -> Targets:
        size = (*leading, rows.target_bucket(rows.tokens))
        integers, numbers = array(jnp.int32, *size), array(jnp.float32, *size)
        allowed = array(jnp.int32, *size, _CHOICE_WIDTH) if choosing else None
        return Targets(integers, integers, numbers, numbers, numbers, numbers, allowed)

    kinds = [False] * (rollout.reflects or not rollout.constrained) + [True] * rollout.constrained
    nodes = array(jnp.int32, *leading, rows.tokens)
    batch = Batch(nodes, nodes, nodes, tuple(map(targets, kinds)), array(jnp.int32))
    state, constants = update.state_layout(objective), constants_layout(placement)
    rates = update.rates_at(1, settings)
    return update.update.lower(objective, settings.optimizer, state, constants, batch, rates)


def lower_prefill(engine: programs.Engine) -> jax.stages.Lowered:
    decoder, geometry = engine.decoder, engine.geometry
    context = geometry.prefill_context(geometry.pages_for(geometry.sequence_tokens))
    width = geometry.context_bucket(context, geometry.row_tokens)
    rows = _queries(decoder, geometry.prefill_rows, geometry.row_tokens, width)
    cache = cache_layout(decoder, geometry)
    return programs.prefill.lower(engine, policy_layout(decoder), cache, rows)


def lower_decode(engine: programs.Engine) -> jax.stages.Lowered:
    decoder, geometry = engine.decoder, engine.geometry
    width = geometry.decode_context(geometry.pages_for(geometry.sequence_tokens))
    queries = _queries(decoder, geometry.rows, 1, width)
    uniforms = _replicated(decoder, jnp.float32, geometry.round_tokens, geometry.rows, 1)
    rows = programs.Decoding(queries, queries.tokens, uniforms)
    writable = _replicated(decoder, bool, decoder.architecture.vocabulary)
    cache = cache_layout(decoder, geometry)
    return programs.decode.lower(
        engine, policy_layout(decoder), cache, rows, writable, Drawing(1.0)
    )


def _queries(decoder: Decoder, rows: int, length: int, width: int) -> Queries:
    tokens, pages = (_replicated(decoder, jnp.int32, rows, size) for size in (length, width))
    return Queries(tokens, tokens, tokens, pages, pages)


def _replicated(decoder: Decoder, dtype: Any, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.replicated(decoder.mesh))
