"""The Flax decoder that the sampler and the learner share.

Its variables are two collections: `params`, named as in Hugging Face checkpoints, and the LoRA
`adapter`. Layers are stacked along a first axis. How tokens attend to each other is a function
passed in, which is all that differs between training, prefill and decoding.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from mage_jax.models import sharding
from mage_jax.models.architecture import Architecture
from mage_jax.models.families import Rope
from mage_jax.models.products import KEEP_COSTLY, costly, matmul, weight_first

Variables = dict[str, Any]
# (queries [B,T,H,E], keys [B,T,K,E], values [B,T,K,E], cache, layer) → (mixed [B,T,H,E], cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]
Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, [B, T, 1, E / 2].
_Carry = tuple[jax.Array, Any]  # The residual stream and the cache.
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Norm(nn.Module):
    """x / rms(x) · weight, with the statistics in float32. If `centred`, · (1 + weight)."""

    epsilon: float
    centred: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.zeros if self.centred else nn.initializers.ones
        weight = _declare(self, "weight", init, features=x.shape[-1])
        exact = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(exact * exact, axis=-1, keepdims=True) + self.epsilon)
        if self.centred:
            return (exact * scale * (1 + weight.astype(jnp.float32))).astype(x.dtype)
        return (exact * scale).astype(x.dtype) * weight.astype(x.dtype)


class Linear(nn.Module):
    """x·W + b + (alpha / rank)·x·A·B (Hu et al., arXiv 2106.09685)."""

    size: int
    axes: tuple[str, str]
    lora_rank: int
    lora_alpha: float
    biased: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inputs, outputs = {self.axes[0]: x.shape[-1]}, {self.axes[1]: self.size}
        rows, x = x.shape[:-1], x.reshape(-1, x.shape[-1])
        if self.has_variable("params", "transposed"):  # See `weights.unstack`.
            y = weight_first(x, self.get_variable("params", "transposed"))
        else:
            weight = _declare(self, "weight", nn.initializers.lecun_normal(), **inputs, **outputs)
            y = matmul(x, weight.astype(x.dtype))
        if self.biased:
            y += _declare(self, "bias", nn.initializers.zeros, **outputs).astype(x.dtype)
        # Left out of the variables, the adapter is off: that is the starting model.
        if self.lora_rank and (self.is_initializing() or self.has_variable("adapter", "a")):
            like_peft = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
            a = self._adapter("a", like_peft, **inputs, rank=self.lora_rank)
            b = self._adapter("b", nn.initializers.zeros, rank=self.lora_rank, **outputs)
            narrow = costly(matmul(x, a.astype(x.dtype)) * (self.lora_alpha / self.lora_rank))
            y += matmul(narrow, b.astype(x.dtype))
        return costly(y).reshape(*rows, self.size)

    def _adapter(self, name: str, init: Callable, **axes: int) -> jax.Array:
        def create() -> Any:
            labelled = nn.with_partitioning(init, tuple(axes))
            return labelled(self.make_rng("params"), tuple(axes.values()), jnp.float32)

        return self.variable("adapter", name, create).value


class Layer(nn.Module):
    """Attention and a gated MLP, each added to the residual stream."""

    architecture: Architecture
    mesh: jax.sharding.Mesh
    lora_rank: int
    lora_alpha: float
    attend: Attend

    @nn.compact
    def __call__(
        self, carry: _Carry, index: jax.Array, rotations: list[Rotation]
    ) -> tuple[_Carry, None]:
        (x, cache), residual = carry, self.architecture.residual_multiplier
        norms = self.architecture.traits.attention_norms
        mixed, cache = self._attention(self._norm(norms.before, x), cache, index, rotations)
        x += _scaled(self._norm(norms.after, mixed), residual)

        norms = self.architecture.traits.mlp_norms
        normed = self._norm(norms.before, sharding.by_rows(x, self.mesh))
        x += _scaled(self._norm(norms.after, self._mlp(normed)), residual)
        return (sharding.by_rows(x, self.mesh), cache), None

    @nn.nowrap
    def _attention(
        self, x: jax.Array, cache: Any, index: jax.Array, rotations: list[Rotation]
    ) -> tuple[jax.Array, Any]:
        shape = self.architecture
        queries = self._heads("q_proj", x, shape.heads, norm="q_norm")
        keys = self._heads("k_proj", x, shape.kv_heads, norm="k_norm")
        values = self._heads("v_proj", x, shape.kv_heads)
        if shape.score_divisor:  # Every back end divides by the root of the head size.
            queries *= (shape.head_size / shape.score_divisor) ** 0.5
        rotation = _rotation_of_layer(shape, rotations, index)
        queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        mixed, cache = self.attend(queries, keys, values, cache, index)
        flat = mixed.reshape(*x.shape[:-1], -1)
        return self._linear("o_proj", shape.width, ("heads", "width"))(flat), cache

    @nn.nowrap
    def _heads(self, name: str, x: jax.Array, count: int, norm: str | None = None) -> jax.Array:
        size, family = self.architecture.head_size, self.architecture.traits
        flat = self._linear(name, count * size, ("width", "heads"), family.qkv_biases)(x)
        if family.qk_norm == "all":
            flat = self._norm(norm, flat)
        heads = flat.reshape(*x.shape[:-1], count, size)
        return self._norm(norm, heads) if family.qk_norm == "head" else heads

    @nn.nowrap
    def _mlp(self, x: jax.Array) -> jax.Array:
        shape = self.architecture
        if shape.traits.fused_mlp:
            both = self._linear("input_linear", 2 * shape.mlp_width, ("width", "mlp"))(x)
            gate, up = jnp.split(both, 2, axis=-1)
        else:
            gate = self._linear("gate_proj", shape.mlp_width, ("width", "mlp"))(x)
            up = self._linear("up_proj", shape.mlp_width, ("width", "mlp"))(x)
        gated = _ACTIVATIONS[shape.traits.activation](gate) * up
        name = "output_linear" if shape.traits.fused_mlp else "down_proj"
        return self._linear(name, shape.width, ("mlp", "width"))(gated)

    @nn.nowrap
    def _linear(self, name: str, size: int, axes: tuple[str, str], biased: bool = False) -> Linear:
        return Linear(size, axes, self.lora_rank, self.lora_alpha, biased, name=name)

    @nn.nowrap
    def _norm(self, name: str | None, x: jax.Array) -> jax.Array:
        """Applies the norm of this name, if there is one."""
        shape = self.architecture
        return Norm(shape.norm_epsilon, shape.traits.centred_norms, name=name)(x) if name else x


class Decoder(nn.Module):
    """Maps tokens to final hidden states. `head` turns those into logits, only where needed."""

    architecture: Architecture
    mesh: jax.sharding.Mesh
    dtype: Any = jnp.float32
    lora_rank: int = 0
    lora_alpha: float = 1.0
    remat: bool = False

    @nn.compact
    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, cache: Any = None
    ) -> tuple[jax.Array, Any]:
        """`tokens` and `positions` are [B, T]. Returns hidden states [B, T, D] and the cache."""
        shape = self.architecture
        table = {"vocabulary": shape.vocabulary, "width": shape.width}
        small = nn.initializers.normal(0.02 if shape.tied_embeddings else 1.0)
        embedding = _declare(self, "embed_tokens", small, **table)
        if not shape.tied_embeddings:
            _declare(self, "lm_head", nn.initializers.normal(0.02), **table)
        x = sharding.by_rows(embedding[tokens].astype(self.dtype), self.mesh)
        if shape.traits.scaled_embeddings:
            x *= jnp.asarray(shape.width**0.5, self.dtype)
        x = _scaled(x, shape.embedding_multiplier)

        x, cache = self._layers((x, cache), _rotations(shape, positions), attend)
        hidden = Norm(shape.norm_epsilon, shape.traits.centred_norms, name="norm")(x)
        return _scaled(hidden, 1 / shape.logit_divisor), cache

    @nn.nowrap
    def _layers(self, carry: _Carry, rotations: list[Rotation], attend: Attend) -> _Carry:
        fields = (self.architecture, self.mesh, self.lora_rank, self.lora_alpha, attend)
        if self.has_variable("params", "layers_0"):  # See `weights.split_layers` and `unstack`.
            for index in range(self.architecture.layers):
                unstacked = Layer(*fields, name=f"layers_{index}")
                carry, _ = unstacked(carry, jnp.int32(index), rotations)
            return carry

        layer: Any = Layer
        if self.remat:
            layer = nn.remat(Layer, prevent_cse=False)
        elif sharding.platform(self.mesh) == "cpu":  # There, memory traffic costs more than a norm.
            layer = nn.remat(Layer, prevent_cse=False, policy=KEEP_COSTLY)
        layers = nn.scan(
            layer,
            variable_axes={"params": 0, "adapter": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            metadata_params={nn.PARTITION_NAME: "layers"},
            check_constancy_invariants=False,  # The check traces the layer a second time.
        )(*fields, name="layers")
        return layers(carry, jnp.arange(self.architecture.layers), rotations)[0]

    @nn.nowrap
    def run(self, variables: Variables, *inputs: Any) -> tuple[jax.Array, Any]:
        """`apply`, with the return type of `__call__`."""
        return cast(tuple[jax.Array, Any], self.apply(variables, *inputs))

    @nn.nowrap
    def head(self, variables: Variables) -> jax.Array:
        """The output matrix [V, D]."""
        name = "embed_tokens" if self.architecture.tied_embeddings else "lm_head"
        return variables["params"][name].astype(self.dtype)


def _scaled(x: jax.Array, multiplier: float) -> jax.Array:
    return x if multiplier == 1 else x * multiplier


def _rotations(architecture: Architecture, positions: jax.Array) -> list[Rotation]:
    """The angles of `positions` [B, T], computed once for all layers that share them."""
    ropes = dict.fromkeys(architecture.ropes)
    return [_rotation(rope, architecture.head_size, positions) for rope in ropes]


def _rotation_of_layer(
    architecture: Architecture, choices: list[Rotation], layer: jax.Array
) -> Rotation:
    """The one of `choices`, as `_rotations` gives them, that `layer` uses."""
    distinct = list(dict.fromkeys(architecture.ropes))
    which = jnp.array([distinct.index(rope) for rope in architecture.ropes])[layer]
    return jax.tree.map(lambda *cases: jax.lax.select_n(which, *cases), *choices)


def _rotate(heads: jax.Array, by: Rotation) -> jax.Array:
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


def _declare(module: nn.Module, name: str, init: Callable, **axes: int) -> Any:
    """A weight whose keywords give the logical name and size of each axis."""
    labelled = nn.with_partitioning(init, tuple(axes))
    return module.param(name, labelled, tuple(axes.values()), jnp.float32)
