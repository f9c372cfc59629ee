"""Rotary position embeddings (Su et al., arXiv 2104.09864), in Hugging Face's layout."""

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.models.architecture import Architecture

Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, [B, T, 1, E / 2].


def rotation(architecture: Architecture, positions: jax.Array) -> Rotation:
    """The angles of `positions` [B, T], computed once for all layers."""
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(architecture)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(heads: jax.Array, by: Rotation) -> jax.Array:
    """Turns each pair (i, i + E / 2) of `heads` [B, T, H, E]."""
    cos, sin = by
    first, second = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(heads.dtype)


def _frequencies(architecture: Architecture) -> np.ndarray:
    size = architecture.head_size
    frequencies = architecture.rope_theta ** -(np.arange(0, size, 2) / size)
    if scaling := architecture.rope_scaling:
        # Waves that turn often within the original context stay; slow ones are stretched.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)
