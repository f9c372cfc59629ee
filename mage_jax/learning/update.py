"""The learner: one optimiser step as a pure, sharded function."""

import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mage_jax.config.sections.learning import OptimizerSettings
from mage_jax.config.settings import Settings
from mage_jax.learning import gradient
from mage_jax.learning.batch import Batch
from mage_jax.learning.gradient import Constants, LearnerSpec
from mage_jax.models import sharding, weights


@flax.struct.dataclass
class TrainState:
    """All that training changes, in float32 so that small updates are not rounded away."""

    trained: Any  # The `adapter` under LoRA, else the `params`.
    optimizer: optax.OptState


@flax.struct.dataclass
class Rates:
    """The values that follow a schedule."""

    learning_rate: float
    entropy_weight: float


def rates_at(step: int, settings: Settings) -> Rates:
    """The rates of training step `step`, from 1. They ignore `steps`, so a run can be extended."""
    optimizer, loss = settings.optimizer, settings.loss
    progress = min((step - 1) / optimizer.decay_steps, 1.0) if optimizer.decay_steps else 0.0
    return Rates(
        optimizer.learning_rate * (1 + progress * (optimizer.final_rate_share - 1)),
        loss.entropy_weight * (1 + progress * (loss.final_entropy_share - 1)),
    )


def make_optimizer(settings: OptimizerSettings, learning_rate: Any) -> optax.GradientTransformation:
    """AdamW on the clipped gradient. Its state does not depend on the arguments' values."""
    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm),
        optax.adamw(learning_rate, weight_decay=settings.weight_decay),
    )


def state_layout(spec: LearnerSpec, settings: OptimizerSettings) -> TrainState:
    """A `ShapeDtypeStruct` with its sharding for each array of the state."""
    trained = weights.layout(spec.decoder, spec.collection)
    optimizer, everywhere = make_optimizer(settings, 0.0), sharding.replicated(spec.decoder.mesh)
    state = optax.tree_map_params(
        optimizer,
        lambda _, weight: weight,
        jax.eval_shape(optimizer.init, trained),
        trained,
        transform_non_params=lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere),
    )
    return TrainState(trained, state)


def initial_state(spec: LearnerSpec, settings: OptimizerSettings, trained: Any) -> TrainState:
    """The state before the first update, which starts from the weights `trained`."""
    where = weights.shardings(state_layout(spec, settings).optimizer)
    initialise = jax.jit(make_optimizer(settings, 0.0).init, out_shardings=where)
    return TrainState(trained, initialise(trained))


def batch_sharding(array: Any, mesh: Mesh) -> NamedSharding:
    """Where an array of a `Batch` goes: split by row."""
    return NamedSharding(
        mesh, PartitionSpec(None, sharding.ROWS) if array.ndim else PartitionSpec()
    )


def place_batch(batch: Batch, mesh: Mesh) -> Batch:
    """Every host holds the same packed batch, and hands its devices their rows."""
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, batch_sharding(x, mesh), x.__getitem__),
        batch,
    )


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def update(
    spec: LearnerSpec,
    settings: OptimizerSettings,
    state: TrainState,
    constants: Constants,
    batch: Batch,
    rates: Rates,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One step of AdamW. If the loss or the gradient is not finite, the state stays as it was."""
    grads, metrics = gradient.gradient(spec, state.trained, constants, batch, rates.entropy_weight)
    changes, optimizer = make_optimizer(settings, rates.learning_rate).update(
        grads, state.optimizer, state.trained
    )
    moved = TrainState(optax.apply_updates(state.trained, changes), optimizer)

    norm = optax.tree.norm(grads)
    finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
    state = optax.tree.where(finite, moved, state)
    where = weights.shardings(state_layout(spec, settings))
    state = jax.lax.with_sharding_constraint(state, where)
    return state, metrics | {"grad_norm": norm, "skipped_updates": ~finite}


rescore = jax.jit(gradient.rescore, static_argnums=0)
