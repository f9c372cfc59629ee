"""The shapes and shardings of a decoder's variables, and their random start."""

import functools
import operator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from mage_jax.models import sharding
from mage_jax.models.decoder import Decoder, Variables


def _initialise(decoder: Decoder, key: jax.Array) -> Variables:
    rows = jnp.zeros((decoder.mesh.size, 1), jnp.int32)
    return dict(decoder.init(key, rows, rows, lambda queries, *_: (queries, None)))


@functools.cache
def _labelled(decoder: Decoder) -> Variables:
    return jax.eval_shape(lambda: _initialise(decoder, jax.random.key(0)))


def layout(decoder: Decoder, collection: str, dtype: Any = jnp.float32) -> Any:
    """A `ShapeDtypeStruct` with its sharding for each weight of `params` or `adapter`."""

    def place(weight: nn.Partitioned) -> jax.ShapeDtypeStruct:
        shape = weight.value.shape
        where = sharding.for_weight(weight.names, shape, decoder.mesh)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

    return jax.tree.map(
        place, _labelled(decoder)[collection], is_leaf=lambda x: isinstance(x, nn.Partitioned)
    )


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def random_weights(decoder: Decoder, collection: str, seed: int, dtype: Any = jnp.float32) -> Any:
    """Fresh weights, created straight into their shardings."""

    def create(seed: jax.Array) -> Any:
        weights = nn.unbox(_initialise(decoder, jax.random.key(seed))[collection])
        return jax.tree.map(lambda weight: weight.astype(dtype), weights)

    return jax.jit(create, out_shardings=shardings(layout(decoder, collection)))(seed)


def unstack(variables: Variables) -> Variables:
    """A copy with an array for each layer, over which the decoder unrolls its loop.

    A CPU copies a layer out of the stack at every use, which takes as long as decoding a few rows.
    """

    def split(collection: Any) -> Any:
        rest = {name: value for name, value in collection.items() if name != "layers"}
        return rest | _split_layers(collection["layers"])

    return {name: split(collection) for name, collection in variables.items()}


@jax.jit
def _split_layers(layers: Any) -> dict[str, Any]:
    count = len(jax.tree.leaves(layers)[0])
    return {f"layers_{n}": jax.tree.map(operator.itemgetter(n), layers) for n in range(count)}


def merge_adapter(decoder: Decoder, params: Any, adapter: Any) -> Any:
    """`params` with W + (alpha / rank)·A·B for each adapted matrix W."""
    layers = dict(params["layers"])
    for name, factors in adapter["layers"].items():
        change = jnp.matmul(factors["a"], factors["b"], precision="highest")
        weight = layers[name]["weight"] + decoder.lora_alpha / decoder.lora_rank * change
        layers[name] = {**layers[name], "weight": weight}
    return {**params, "layers": layers}
