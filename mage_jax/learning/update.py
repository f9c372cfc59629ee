"""The learner: one optimiser step as a pure, sharded function."""

import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mage_jax.config.sections.learning import OptimizerSettings
from mage_jax.learning import gradient
from mage_jax.learning.batch import Batch
from mage_jax.learning.gradient import Constants, LearnerSpec
from mage_jax.learning.optimizers import Rates, make_optimizer
from mage_jax.models import sharding, weights


@flax.struct.dataclass
class TrainState:
    """All that training changes, in float32 so that small updates are not rounded away."""

    trained: Any  # The `adapter` under LoRA, else the `params`.
    optimizer: optax.OptState


def state_layout(spec: LearnerSpec, settings: OptimizerSettings) -> TrainState:
    """A `ShapeDtypeStruct` with its sharding for each array of the state."""
    trained = weights.layout(spec.decoder, spec.collection)
    optimizer, everywhere = make_optimizer(settings, 0.0), sharding.replicated(spec.decoder.mesh)
    state = jax.eval_shape(optimizer.init, trained)
    by_path = dict(jax.tree.leaves_with_path(trained))

    def placed(path: tuple, array: Any) -> Any:
        """What mirrors a weight is split as that is. Counts and factored moments are small."""
        mirrored = (by_path.get(path[start:]) for start in range(len(path)))
        weight = next(
            (each for each in mirrored if getattr(each, "shape", None) == array.shape), None
        )
        where = everywhere if weight is None else weight.sharding
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where)

    return TrainState(trained, jax.tree.map_with_path(placed, state))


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
    if mesh.size == 1 and sharding.platform(mesh) == "cpu":  # The call itself takes NumPy faster.
        return batch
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
    """One optimiser step. If the loss or the gradient is not finite, the state stays as it was."""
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
