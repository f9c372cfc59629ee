"""Finds the loss that `loss.name` names, whether ours or the user's own."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from mage_jax.config.sections.learning import LossSettings
from mage_jax.errors import UserError, origin, unknown
from mage_jax.learning import loss
from mage_jax.learning.loss import Objective, SampledTokens
from mage_jax.user_code import import_function

BUILT_IN: dict[str, Objective] = {"ppo": loss.ppo, "gspo": loss.gspo, "cispo": loss.cispo}


class TokenLoss(Protocol):
    """A loss of your own, which `loss.name` names by its import path."""

    def __call__(self, tokens: SampledTokens, /) -> jax.Array:
        """Each token's loss, from that token's values alone. It is traced by JAX."""


@dataclasses.dataclass(frozen=True)
class _UsersObjective:
    function: TokenLoss

    def __call__(
        self, tokens: SampledTokens, settings: LossSettings
    ) -> tuple[jax.Array, jax.Array]:
        name, shape = f"loss.name '{settings.name}'", tokens.logprob.shape
        try:
            losses = self.function(tokens)
        except Exception as error:
            raise UserError(f"{name} failed. {origin(error)}") from error
        if getattr(losses, "shape", None) != shape:
            found = getattr(losses, "shape", type(losses).__name__)
            raise UserError(f"{name} must return one loss for each token, {shape}, not {found}.")
        return losses, jnp.zeros(shape, bool)


def load_objective(settings: LossSettings) -> Objective:
    """The objective that `settings` name. A user's is traced once, so that a fault shows now."""
    if settings.name in BUILT_IN:
        return BUILT_IN[settings.name]
    if ":" not in settings.name:
        raise unknown("loss", settings.name, BUILT_IN)
    objective = _UsersObjective(import_function(settings.name, "loss.name"))
    values = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    jax.eval_shape(lambda x: objective(SampledTokens(x, x, x, x), settings), values)
    return objective
