"""The decoder's matrix products and its logits, arranged to suit XLA's CPU back end.

The gradient of a product's right factor sums over rows, and a CPU's fast kernels need one factor
transposed for that. JAX always picks the cotangent. These pick the smaller one, which for an
adapter or for attention is ten to a hundred times smaller.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_Pair = tuple[jax.Array, jax.Array]
FORBIDDEN = -1e30  # Finite, so that 0 · log 0 is 0 and no gradient is NaN.
KEEP_COSTLY = jax.checkpoint_policies.save_only_these_names("costly")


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


def costly(x: jax.Array) -> jax.Array:
    """Marks a value that the backward pass should keep rather than recompute."""
    return checkpoint_name(x, "costly")


def weight_first(x: jax.Array, weight: jax.Array) -> jax.Array:
    """x·weightᵀ for a few rows x. A CPU repacks the right factor, so that should be x."""
    keep = jax.lax.optimization_barrier
    return keep(weight @ keep(x.reshape(-1, x.shape[-1]).T)).T.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right`, for two matrices."""
    return left @ right


def _matmul_backward(saved: _Pair, cotangent: jax.Array) -> _Pair:
    left, right = saved
    d_left = cotangent @ right.mT
    d_right = jax.lax.platform_dependent(
        left, cotangent, cpu=_transposed_product, default=lambda left, right: left.mT @ right
    )
    return d_left, d_right


matmul.defvjp(lambda left, right: (left @ right, (left, right)), _matmul_backward)


@jax.custom_vjp
def softmax_product(
    queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array
) -> jax.Array:
    """softmax(queries·keysᵀ + bias)·values.

    Args:
      queries: [B, K, G·T, E], the G query heads of each KV head one after the other.
      keys: [B, K, S, E].
      values: [B, K, S, E].
      bias: [B, T, S], a constant.
    """
    return _softmax_forward(queries, keys, values, bias)[0]


def _softmax_forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    scores = queries @ keys.mT
    by_head = scores.reshape(*scores.shape[:2], -1, *bias.shape[1:])
    scores = (by_head + bias[:, None, None]).reshape(scores.shape)
    weights = costly(jnp.exp(scores - scores.max(axis=-1, keepdims=True)))
    scale = costly(1 / weights.sum(axis=-1, keepdims=True))  # Cheaper on the narrow result.
    mixed = costly(weights @ values * scale)
    return mixed, (queries, keys, values, weights, scale, mixed)


def _softmax_backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple:
    queries, keys, values, weights, scale, mixed = saved
    cotangent *= scale
    d_scores = weights * (cotangent @ values.mT - (cotangent * mixed).sum(axis=-1, keepdims=True))
    d_keys = _transposed_product(d_scores, queries)
    d_values = _transposed_product(weights, cotangent)
    return d_scores @ keys, d_keys, d_values, None


softmax_product.defvjp(_softmax_forward, _softmax_backward)


def _transposed_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """leftᵀ·right."""
    keep = jax.lax.optimization_barrier  # Or the compiler folds the transposes back in.
    if left.shape[-1] <= right.shape[-1]:
        return keep(left.mT) @ right
    return keep(keep(right.mT) @ left).mT
