"""The plain back end, which suits any devices: it copies each row's pages out of the cache."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from mage_jax.models import attention, logits, sharding
from mage_jax.models.decoder import Attend, Decoder, Variables
from mage_jax.sampling.cache import CacheBackend, Queries, masks, places
from mage_jax.sampling.shapes import SamplerShapes


@dataclasses.dataclass(frozen=True)
class Gathered:
    """The cache is [L·P, page size, 2·K, E], with keys and values interleaved by head.

    The other back ends change what they need to of this one.
    """

    name: ClassVar[str] = "plain attention over copied pages"
    in_place: ClassVar[bool] = False
    row_by_row: ClassVar[bool] = False

    def fallback(self) -> CacheBackend | None:
        return None

    def layout(self, decoder: Decoder, shapes: SamplerShapes) -> jax.ShapeDtypeStruct:
        model = decoder.architecture
        shape = (model.layers * shapes.pages, shapes.page_size, 2 * model.kv_heads, model.head_size)
        where = NamedSharding(decoder.mesh, by_heads(decoder, 2))
        return jax.ShapeDtypeStruct(shape, decoder.dtype, sharding=where)

    def write(
        self,
        shapes: SamplerShapes,
        rows: Queries,
        keys: jax.Array,
        values: jax.Array,
        cache: jax.Array,
        layer: jax.Array,
    ) -> jax.Array:
        pages, offset = places(rows, shapes.page_size)
        entries = jnp.stack([keys, values], axis=3).reshape(*rows.nodes.shape, *cache.shape[2:])
        return cache.at[layer * shapes.pages + pages, offset].set(entries, mode="promise_in_bounds")

    def prefill(
        self, decoder: Decoder, shapes: SamplerShapes, rows: Queries, backend: attention.Backend
    ) -> Attend:
        mask_of = masks(rows, shapes, decoder)

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, layer: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            cache = self.write(shapes, rows, keys, values, cache, layer)
            context, mask = _read(cache, layer * shapes.pages + rows.pages, decoder), mask_of(layer)
            context = context.reshape(len(mask), mask.shape[2], keys.shape[2], 2, -1)
            return backend(queries, context[..., 0, :], context[..., 1, :], mask), cache

        return attend

    def decode(self, decoder: Decoder, shapes: SamplerShapes, rows: Queries) -> Attend:
        return self.prefill(decoder, shapes, rows, attention.plain)

    def for_decoding(
        self, decoder: Decoder, policies: Mapping[str, Variables]
    ) -> Callable[[str], Variables]:
        return policies.__getitem__

    def open_logits(self, hidden: jax.Array, head: jax.Array, writable: Any) -> jax.Array:
        return logits.open_logits(hidden, head, writable)


def by_heads(decoder: Decoder, axis: int) -> PartitionSpec:
    """Splits an array whose heads lie along `axis`, if the mesh divides the KV heads."""
    split = sharding.head_axis(decoder.architecture.kv_heads, decoder.mesh)
    return PartitionSpec(*[None] * axis, split)


def per_device(kernel: Callable[..., jax.Array], decoder: Decoder, tables: int) -> Any:
    """Runs `kernel(queries [B, H, E], cache, *tables)` on each device's own heads."""
    heads = by_heads(decoder, 1)
    specs = (heads, by_heads(decoder, 2), *[PartitionSpec()] * tables)
    return jax.shard_map(
        kernel, mesh=decoder.mesh, in_specs=specs, out_specs=heads, check_vma=False
    )


def _read(cache: jax.Array, pages: jax.Array, decoder: Decoder) -> jax.Array:
    """`cache[pages]`. Unless a page is flat, the TPU compiler transposes the whole cache first."""

    def read(cache: jax.Array, pages: jax.Array) -> jax.Array:
        flat = cache.reshape(len(cache), -1, cache.shape[-1])
        return flat.at[pages].get(mode="promise_in_bounds").reshape(pages.shape + cache.shape[1:])

    specs, result = (by_heads(decoder, 2), PartitionSpec()), by_heads(decoder, 3)
    return jax.shard_map(read, mesh=decoder.mesh, in_specs=specs, out_specs=result)(cache, pages)
