"""The optimisers that `optimizer.name` names, and the schedules of the rates."""

from typing import Any

import flax.struct
import jax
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
    weight, steps = loss.entropy_weight, optimizer.decay_steps
    entropy = optax.linear_schedule(weight, weight * loss.final_entropy_share, steps)
    with jax.enable_x64(True):
        return Rates(float(_learning_rate(optimizer)(step - 1)), float(entropy(step - 1)))


def _learning_rate(settings: OptimizerSettings) -> optax.Schedule:
    """The first step of a warm-up already moves the weights, and the step after it is the peak."""
    peak, steps, share = settings.learning_rate, settings.decay_steps, settings.final_rate_share
    rising = optax.linear_schedule(peak / (settings.warmup_steps + 1), peak, settings.warmup_steps)
    falling = optax.linear_schedule(peak, peak * share, steps)
    if settings.schedule == "cosine":
        falling = optax.cosine_decay_schedule(peak, steps, alpha=share)
    return optax.join_schedules([rising, falling], [settings.warmup_steps])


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
