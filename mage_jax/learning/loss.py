"""The loss of each sampled token, ours or the user's own. Whoever calls one takes the mean."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import chex
import flax.struct
import jax
import jax.numpy as jnp

from mage_jax.config.settings import LossSettings
from mage_jax.errors import UserError, origin, unknown
from mage_jax.user_code import import_function

_LARGEST_LOG_RATIO = 20.0  # exp overflows at 88, and a masked infinity still gives a NaN gradient.


@flax.struct.dataclass
class SampledTokens:
    """What a loss knows about some sampled tokens. Every array has the same shape.

    Attributes:
      logprob: log π of each token under the weights being trained. The gradient flows through it.
      old_logprob: The same, under the weights that drew it.
      advantage: That of its turn.
      turn_log_ratio: The mean of `logprob − old_logprob` over its turn, with no gradient.
    """

    logprob: jax.Array
    old_logprob: jax.Array
    advantage: jax.Array
    turn_log_ratio: jax.Array


class TokenLoss(Protocol):
    """A loss of your own, which `loss.name` names by its import path."""

    def __call__(self, tokens: SampledTokens, /) -> jax.Array:
        """Each token's loss, from that token's values alone. It is traced by JAX."""


# Gives each token's loss, and whether it was clipped.
Objective = Callable[[SampledTokens, LossSettings], tuple[jax.Array, jax.Array]]


def ppo(tokens: SampledTokens, settings: LossSettings) -> tuple[jax.Array, jax.Array]:
    """PPO's clipped surrogate, with separate clips and the dual clip.

    With r = π / π_old, the loss is max(−A·r, −A·clip(r, 1 − ε_low, 1 + ε_high)) (Schulman et al.,
    arXiv 1707.06347; Yu et al., arXiv 2503.14476), and no more than −A·c when A < 0 (Ye et al.,
    arXiv 1912.09729).

    Args:
      tokens: π, π_old and A.
      settings: `clip`, `clip_high` and `dual_clip` are ε_low, ε_high and c.
    """
    advantage = tokens.advantage
    loss, clipped = _clipped_surrogate(tokens.logprob - tokens.old_logprob, advantage, settings)
    loss = jnp.where(advantage < 0, jnp.minimum(loss, -advantage * settings.dual_clip), loss)
    return loss, clipped


def gspo(tokens: SampledTokens, settings: LossSettings) -> tuple[jax.Array, jax.Array]:
    """The clipped surrogate of the turn's ratio s = (Π π / π_old)^(1/|y|) (GSPO, arXiv 2507.18071).

    Each token gets sg[s]·π / sg[π], where sg stops the gradient. The mean of these over a turn has
    the value and the gradient of s.

    Args:
      tokens: π, log s and A.
      settings: `clip` and `clip_high`.
    """
    log_ratio = tokens.turn_log_ratio + tokens.logprob - jax.lax.stop_gradient(tokens.logprob)
    return _clipped_surrogate(log_ratio, tokens.advantage, settings)


def cispo(tokens: SampledTokens, settings: LossSettings) -> tuple[jax.Array, jax.Array]:
    """−sg[clip(r, 1 − ε_low, 1 + ε_high)]·A·log π, from CISPO (arXiv 2506.13585).

    Args:
      tokens: π, π_old and A, with r = π / π_old.
      settings: `clip` and `clip_high` are ε_low and ε_high.
    """
    ratio = jax.lax.stop_gradient(_ratio(tokens.logprob - tokens.old_logprob))
    weight = jnp.clip(ratio, *settings.clip_range)
    return -weight * tokens.advantage * tokens.logprob, weight != ratio


def likelihood(tokens: SampledTokens, settings: LossSettings) -> tuple[jax.Array, jax.Array]:
    """−log π, the supervised loss of the warm start."""
    return -tokens.logprob, jnp.zeros(tokens.logprob.shape, bool)


BUILT_IN: dict[str, Objective] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}
WITHOUT_TURN_RATIO = (ppo, cispo, likelihood)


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


def sampler_weight(old_logprob: jax.Array, sampler_logprob: jax.Array, cap: float) -> jax.Array:
    """min(π_old / π_sampler, C): the truncated importance weight between learner and sampler.

    Args:
      old_logprob: log π_old of each token, as the learner computes it before its first update.
      sampler_logprob: The log-probability with which the token was really drawn.
      cap: C.
    """
    return jnp.minimum(_ratio(old_logprob - sampler_logprob), cap)


def k3(logprob: jax.Array, other_logprob: jax.Array) -> jax.Array:
    """q/p − 1 − log(q/p), an estimate of KL(p ‖ q) at a sample of p that is never negative.

    Args:
      logprob: log p of each sampled token.
      other_logprob: log q of the same tokens.
    """
    chex.assert_equal_shape([logprob, other_logprob])
    log_ratio = jnp.clip(other_logprob - logprob, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    return jnp.expm1(log_ratio) - log_ratio


def logprob_and_entropy(logits: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log p(token) and −Σ p·log p, for `logits` [..., V] and `token` [...]."""
    chex.assert_shape(token, logits.shape[:-1])
    logprobs = jax.nn.log_softmax(logits)
    # A comparison rather than a gather, which would have to cross a sharded vocabulary.
    chosen = jnp.where(token[..., None] == jnp.arange(logits.shape[-1]), logprobs, 0).sum(axis=-1)
    return chosen, -(jnp.exp(logprobs) * logprobs).sum(axis=-1)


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


def _clipped_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, settings: LossSettings
) -> tuple[jax.Array, jax.Array]:
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = _ratio(log_ratio)
    plain, clipped = -advantage * ratio, -advantage * jnp.clip(ratio, *settings.clip_range)
    return jnp.where(clipped > plain, clipped, plain), clipped > plain


def _ratio(log_ratio: jax.Array) -> jax.Array:
    return jnp.exp(jnp.clip(log_ratio, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO))
