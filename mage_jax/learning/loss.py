"""The loss of each sampled token. Whoever calls these takes the mean."""

from collections.abc import Callable

import chex
import flax.struct
import jax
import jax.numpy as jnp

from mage_jax.config.sections.learning import LossSettings

_LARGEST_LOG_RATIO = 20.0  # exp overflows at 88, and a masked infinity still gives a NaN gradient.


@flax.struct.dataclass
class SampledTokens:
    """What a loss knows about some sampled tokens. Every array has the same shape.

    Attributes:
      logprob: log π of each token under the weights being trained. The gradient flows through it.
      old_logprob: The same, under the weights that drew it.
      advantage: That of its turn.
    """

    logprob: jax.Array
    old_logprob: jax.Array
    advantage: jax.Array


# Gives each token's loss, and whether it was clipped.
Objective = Callable[[SampledTokens, LossSettings], tuple[jax.Array, jax.Array]]


def ppo(tokens: SampledTokens, settings: LossSettings) -> tuple[jax.Array, jax.Array]:
    log_ratio = tokens.logprob - tokens.old_logprob
    return clipped_surrogate(log_ratio, tokens.advantage, settings.clip, settings.dual_clip)


def likelihood(tokens: SampledTokens, settings: LossSettings) -> tuple[jax.Array, jax.Array]:
    """−log π, the supervised loss of the warm start."""
    return -tokens.logprob, jnp.zeros(tokens.logprob.shape, bool)


def clipped_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, clip: float, dual_clip: float
) -> tuple[jax.Array, jax.Array]:
    """PPO's loss with the dual clip, and where the ordinary clip binds.

    With r = π / π_old, the loss is max(−A·r, −A·clip(r, 1 − ε, 1 + ε)) (Schulman et al., arXiv
    1707.06347), and no more than −A·c when A < 0 (Ye et al., arXiv 1912.09729).

    Args:
      log_ratio: log r, for each token.
      advantage: A, of the same shape.
      clip: ε.
      dual_clip: c.
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(jnp.clip(log_ratio, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO))
    plain = -advantage * ratio
    clipped = -advantage * jnp.clip(ratio, 1 - clip, 1 + clip)
    loss = jnp.where(clipped > plain, clipped, plain)
    loss = jnp.where(advantage < 0, jnp.minimum(loss, -advantage * dual_clip), loss)
    return loss, clipped > plain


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
