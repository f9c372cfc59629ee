"""The learner: one optimiser step as a pure, sharded function."""

import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mage_jax.config.settings import OptimizerSettings, Settings
from mage_jax.learning import gradient
from mage_jax.learning.batch import Batch
from mage_jax.learning.gradient import Constants, LearnerSpec
from mage_jax.models import sharding, weights


@flax.struct.dataclass
class TrainState:
    """All that training changes, in float32 so that small updates are not rounded away."""

    trained: Any  # The `adapter` under LoRA, else the `params`.
    adam: optax.ScaleByAdamState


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


def state_layout(spec: LearnerSpec) -> TrainState:
    """A `ShapeDtypeStruct` with its sharding for each array of the state."""
    trained = weights.layout(spec.decoder, spec.collection)
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding.replicated(spec.decoder.mesh))
    return TrainState(trained, optax.ScaleByAdamState(count, trained, trained))


def initial_state(spec: LearnerSpec, trained: Any) -> TrainState:
    where = weights.shardings(state_layout(spec).adam)
    return TrainState(trained, jax.jit(optax.scale_by_adam().init, out_shardings=where)(trained))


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
    optimizer: OptimizerSettings,
    state: TrainState,
    constants: Constants,
    batch: Batch,
    rates: Rates,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One step of AdamW. If the loss or the gradient is not finite, the state stays as it was."""
    grads, metrics = gradient.gradient(spec, state.trained, constants, batch, rates.entropy_weight)
    norm = optax.tree.norm(grads)
    grads = optax.tree.scale(jnp.minimum(1, optimizer.max_gradient_norm / norm), grads)
    direction, adam = optax.scale_by_adam().update(grads, state.adam)
    direction = optax.tree.add_scale(direction, optimizer.weight_decay, state.trained)
    moved = TrainState(optax.tree.add_scale(state.trained, -rates.learning_rate, direction), adam)

    finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
    state = optax.tree.where(finite, moved, state)
    state = jax.lax.with_sharding_constraint(state, weights.shardings(state_layout(spec)))
    return state, metrics | {"grad_norm": norm, "skipped_updates": ~finite}


rescore = jax.jit(gradient.rescore, static_argnums=0)
