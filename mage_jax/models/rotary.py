"""Rotary position embeddings (Su et al., arXiv 2104.09864), in Hugging Face's layout."""

import jax
import jax.numpy as jnp

from mage_jax.models.architecture import Architecture
from mage_jax.models.families.rope import Rope

Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, [B, T, 1, E / 2].


def rotations(architecture: Architecture, positions: jax.Array) -> list[Rotation]:
    """The angles of `positions` [B, T], computed once for all layers that share them."""
    ropes = dict.fromkeys(kind.rope for kind in architecture.kinds)
    return [_rotation(rope, architecture.head_size, positions) for rope in ropes]


def of_layer(architecture: Architecture, choices: list[Rotation], layer: jax.Array) -> Rotation:
    """The one of `choices`, as `rotations` gives them, that `layer` uses."""
    ropes = [kind.rope for kind in architecture.kinds]
    distinct = list(dict.fromkeys(ropes))
    which = jnp.array([distinct.index(rope) for rope in ropes])[layer]
    return jax.tree.map(lambda *cases: jax.lax.select_n(which, *cases), *choices)


def rotate(heads: jax.Array, by: Rotation) -> jax.Array:
    """Turns each pair (i, i + E / 2) of `heads` [B, T, H, E]."""
    cos, sin = by
    first, second = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(heads.dtype)


def _rotation(rope: Rope | None, head_size: int, positions: jax.Array) -> Rotation:
    if rope is None:
        shape = (*positions.shape, 1, head_size // 2)
        return jnp.ones(shape), jnp.zeros(shape)
    angles = positions[..., None, None].astype(jnp.float32) * rope.frequencies(head_size)
    return rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles)
