"""The policy's distribution at a hidden state. The sampler and the learner both use these."""

import jax
import jax.numpy as jnp

from mage_jax.models.products import weight_first

FORBIDDEN = -1e30  # Finite, so that 0 · log 0 is 0 and no gradient is NaN.


def open_logits(
    hidden: jax.Array, head: jax.Array, writable: jax.Array, head_first: bool = False
) -> jax.Array:
    """Logits [..., V] of the `writable` [V] tokens. `head_first` suits a few rows on a CPU."""
    if head_first:
        logits = weight_first(hidden, head)
    else:
        logits = jnp.einsum("...d,vd->...v", hidden, head, preferred_element_type=jnp.float32)
    return jnp.where(writable, logits, FORBIDDEN)


def choice_logits(hidden: jax.Array, head: jax.Array, allowed: jax.Array) -> jax.Array:
    """Logits [..., C] of the `allowed` [..., C] tokens alone, where −1 is padding."""
    rows = head[jnp.maximum(allowed, 0)]
    logits = jnp.einsum("...d,...cd->...c", hidden, rows, preferred_element_type=jnp.float32)
    return jnp.where(allowed >= 0, logits, FORBIDDEN)
