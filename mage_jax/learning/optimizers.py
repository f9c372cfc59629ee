"""The optimisers that `optimizer.name` names, and the schedules of the rates."""

import math
from typing import Any

import flax.struct
import optax

from mage_jax.config.sections.learning import OptimizerSettings
from mage_jax.config.settings import Settings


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
