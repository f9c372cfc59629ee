"""Lowers the real update, prefill and decode programs at their largest shapes, without weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.config.settings import Settings
from mage_jax.devices.placement import Placement
from mage_jax.learning import batches, update
from mage_jax.learning.batches import Batch, Targets
from mage_jax.learning.gradient import Constants
from mage_jax.models import sharding, weights
from mage_jax.models.decoder import Decoder, Variables
from mage_jax.rollout.memory import MEMORIES
from mage_jax.rollout.replies import Tagged, reply_format
from mage_jax.sampling import programs
from mage_jax.sampling.cache import Queries
from mage_jax.sampling.programs import SamplingOptions

_CHOICE_WIDTH = 16


def lower_all(settings: Settings, placement: Placement) -> dict[str, jax.stages.Lowered]:
    sampler = placement.sampler.replicas[0]
    return {
        "update": lower_update(settings, placement),
        "prefill": lower_prefill(sampler),
        "decode": lower_decode(sampler),
        "weight copy": placement.recast("params").lower(_copied_params(placement)),
    }


def constants_layout(placement: Placement) -> Constants:
    learner, decoder = placement.learner, placement.learner.decoder
    starting = weights.layout(decoder, "params", decoder.dtype) if learner.needs_starting else None
    return Constants(starting, _replicated(decoder, bool, decoder.architecture.vocabulary))


def policy_layout(decoder: Decoder) -> Variables:
    collections = ["params", "adapter"] if decoder.lora_rank else ["params"]
    return {name: weights.layout(decoder, name, decoder.dtype) for name in collections}


def lower_update(settings: Settings, placement: Placement) -> jax.stages.Lowered:
    learner, rows, rollout = placement.learner, placement.rows, settings.rollout
    turns = (
        settings.learner.minibatch_turns or rollout.groups * rollout.group_size * rollout.episodes
    )
    leading = (
        batches.microbatch_bucket(
            math.ceil((settings.learner.minibatch_rows or turns) / rows.rows)
        ),
        rows.rows,
    )

    def array(dtype: Any, *shape: int) -> Any:
        plain = jax.ShapeDtypeStruct(shape, dtype)
        return plain.update(sharding=update.batch_sharding(plain, learner.decoder.mesh))

    def targets(choosing: bool) -> Targets:
        size = (*leading, rows.target_bucket(rows.tokens))
        integers, numbers = array(jnp.int32, *size), array(jnp.float32, *size)
        allowed = array(jnp.int32, *size, _CHOICE_WIDTH) if choosing else None
        return Targets(
            node=integers,
            token=integers,
            allowed=allowed,
            site=integers,
            weight=numbers,
            turn=integers,
            turn_tokens=integers,
            advantage=numbers,
            sampler_logprob=numbers,
            old_logprob=numbers,
        )

    kinds = []
    replies = reply_format(rollout)
    if MEMORIES[rollout.memory].reflects or replies.is_free:
        kinds.append(targets(choosing=False))
    if replies.form is not Tagged:
        kinds.append(targets(choosing=True))
    nodes = array(jnp.int32, *leading, rows.tokens)
    batch = Batch(
        tokens=nodes,
        positions=nodes,
        ends=nodes,
        targets=tuple(kinds),
        microbatches=array(jnp.int32),
    )
    state, constants = update.state_layout(learner, settings.optimizer), constants_layout(placement)
    rates = update.rates_at(1, settings)
    return update.update.lower(learner, settings.optimizer, state, constants, batch, rates)


def decoding_layout(sampler: programs.SamplerSpec) -> Variables:
    """The policy's weights as the decode program takes them."""
    return sampler.backend.for_decoding(sampler.decoder, {"": policy_layout(sampler.decoder)})("")


def lower_prefill(sampler: programs.SamplerSpec) -> jax.stages.Lowered:
    decoder, shapes = sampler.decoder, sampler.shapes
    context = shapes.prefill_context(shapes.pages_for(shapes.sequence_tokens))
    width = shapes.context_bucket(context, shapes.row_tokens)
    rows = _queries(shapes.prefill_rows, shapes.row_tokens, width)
    return programs.prefill.lower(sampler, policy_layout(decoder), sampler.cache_layout, rows)


def lower_decode(sampler: programs.SamplerSpec) -> jax.stages.Lowered:
    decoder, shapes = sampler.decoder, sampler.shapes
    queries = _queries(shapes.rows, 1, shapes.pages_for(shapes.sequence_tokens))
    uniforms: Any = np.zeros((shapes.round_tokens, shapes.rows, 1), np.float32)
    rows = programs.Decoding(queries, queries.tokens, uniforms)
    writable = _replicated(decoder, bool, decoder.architecture.vocabulary)
    variables, options = decoding_layout(sampler), SamplingOptions(1.0)
    return programs.decode.lower(sampler, variables, sampler.cache_layout, rows, writable, options)


def _copied_params(placement: Placement) -> Any:
    """The largest tree that goes to the sampler: the trained weights, or an adapter's base."""
    decoder = placement.learner.decoder
    return weights.layout(decoder, "params", decoder.dtype if decoder.lora_rank else jnp.float32)


def _queries(rows: int, length: int, width: int) -> Queries:
    """NumPy arrays, as the scheduler passes. With any others it would compile its own program."""
    tokens: Any = np.zeros((rows, length), np.int32)
    pages: Any = np.zeros((rows, width), np.int32)
    return Queries(tokens=tokens, positions=tokens, nodes=tokens, pages=pages, ends=pages)


def _replicated(decoder: Decoder, dtype: Any, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.replicated(decoder.mesh))
