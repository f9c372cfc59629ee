"""The optimisers that `optimizer.name` names, and the schedules of the rates."""

import math
from typing import Any

import flax.struct
import jax
import optax

from mage_jax.config.sections.learning import OptimizerSettings
from mage_jax.config.settings import Settings

_MUON_MOMENTUM = 0.95
_ADAM_RMS = 0.2  # The usual size of Adam's update, so that Muon's suits the same learning rate.


@flax.struct.dataclass
class Rates:
    """The values that follow a schedule."""

    learning_rate: float
    entropy_weight: float


def rates_at(step: int, settings: Settings) -> Rates:
    """The rates of training step `step`, from 1. They ignore `steps`, so a run can be extended."""
    optimizer, loss = settings.optimizer, settings.loss
    fallen = _progress(step - 1, optimizer.decay_steps)
    entropy_weight = loss.entropy_weight * (1 - fallen * (1 - loss.final_entropy_share))
    return Rates(optimizer.learning_rate * _share_of_peak(step, optimizer), entropy_weight)


def _share_of_peak(step: int, settings: OptimizerSettings) -> float:
    """The first step of a warm-up already moves the weights, and the step after it is the peak."""
    if step <= settings.warmup_steps:
        return step / (settings.warmup_steps + 1)
    fallen = _progress(step - 1 - settings.warmup_steps, settings.decay_steps)
    if settings.schedule == "cosine":
        fallen = (1 - math.cos(math.pi * fallen)) / 2
    return 1 - fallen * (1 - settings.final_rate_share)


def _progress(steps: int, total: int) -> float:
    return min(steps / total, 1) if total else 0


def make_optimizer(settings: OptimizerSettings, learning_rate: Any) -> optax.GradientTransformation:
    """The optimiser on the clipped gradient. Its state depends on nothing but its name."""
    decay = settings.weight_decay
    optimizers = {
        "adamw": optax.adamw(learning_rate, weight_decay=decay),
        "muon": optax.chain(
            _scale_by_muon(),
            optax.add_decayed_weights(decay),
            optax.scale_by_learning_rate(learning_rate),
        ),
        "lion": optax.lion(learning_rate, weight_decay=decay),
        "adafactor": optax.adafactor(
            learning_rate,
            multiply_by_parameter_scale=False,
            weight_decay_rate=learning_rate * decay,
        ),
        "sgd": optax.chain(
            optax.trace(decay=0.9),
            optax.add_decayed_weights(decay),
            optax.scale_by_learning_rate(learning_rate),
        ),
    }
    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm), optimizers[settings.name]
    )


def _scale_by_muon() -> optax.GradientTransformation:
    """Muon (Liu et al., arXiv 2502.16982) for the layers' matrices, and Adam for the other weights.

    Unlike optax's it keeps Adam's whole state, so that a run can change between the two.
    """
    adam = optax.scale_by_adam(b1=_MUON_MOMENTUM)

    def direction(adams: jax.Array, grad: jax.Array, mean: jax.Array) -> jax.Array:
        if grad.ndim < 3:  # Only the layers' matrices are stacked along a third axis.
            return adams
        nesterov = _MUON_MOMENTUM * mean + (1 - _MUON_MOMENTUM) * grad
        return _ADAM_RMS * math.sqrt(max(grad.shape[1:])) * _orthogonalised(nesterov)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        adams, state = adam.update(grads, state)
        return jax.tree.map(direction, adams, grads, state.mu), state

    return optax.GradientTransformation(adam.init, update)


def _orthogonalised(matrices: jax.Array) -> Any:
    """Each of `matrices` [L, M, N] with its singular values near 1: Muon without its momentum."""
    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    muon = optax.contrib.scale_by_muon(beta=0, nesterov=False, weight_dimension_numbers=axes)
    return muon.update(matrices, muon.init(matrices))[0]
