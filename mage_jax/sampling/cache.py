"""The KV cache as a value, and attention that writes to it and reads from it.

The cache is one array [L·P, page size, 2·K, E], with keys and values interleaved by head. All
layers share it, so that the scan over layers updates it in place. On a single CPU device it is
[L · 2·K · P · page size, E], where each head's context is read in long runs.
"""

import functools
import math
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from mage_jax.forest import bucket
from mage_jax.models import attention, sharding
from mage_jax.models.decoder import Attend, Decoder
from mage_jax.sampling.pages import SCRATCH_PAGE
from mage_jax.sampling.shapes import SamplerShapes

_PIECE_BYTES = 2**21


@flax.struct.dataclass
class Queries:
    """Tokens to compute, in rows that each attend over a forest of pages (see `forest`)."""

    tokens: jax.Array  # [B, T]
    positions: jax.Array  # [B, T]
    nodes: jax.Array  # [B, T] The token's index in its row's context; −1 is padding.
    pages: jax.Array  # [B, W] The context, depth first.
    ends: jax.Array  # [B, W] One past each page's last descendant.


def cache_layout(decoder: Decoder, shapes: SamplerShapes) -> jax.ShapeDtypeStruct:
    model = decoder.architecture
    if shapes.piecewise:
        vectors = model.layers * 2 * model.kv_heads * shapes.pages * shapes.page_size
        where = sharding.replicated(decoder.mesh)
        return jax.ShapeDtypeStruct((vectors, model.head_size), decoder.dtype, sharding=where)
    shape = (model.layers * shapes.pages, shapes.page_size, 2 * model.kv_heads, model.head_size)
    spec = PartitionSpec(None, None, sharding.head_axis(model.kv_heads, decoder.mesh))
    return jax.ShapeDtypeStruct(shape, decoder.dtype, sharding=NamedSharding(decoder.mesh, spec))


def attend_gathered(
    rows: Queries, shapes: SamplerShapes, decoder: Decoder, backend: attention.Backend
) -> Attend:
    """Copies each row's pages out of the cache, and attends over them under the tree mask."""
    mask_of = _masks(rows, shapes, decoder)

    def attend(
        queries: jax.Array, keys: jax.Array, values: jax.Array, cache: jax.Array, layer: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        cache = _write(cache, keys, values, rows, layer * shapes.pages)
        context = _read(cache, layer * shapes.pages + rows.pages, decoder)
        mask = mask_of(layer)
        context = context.reshape(len(mask), mask.shape[2], keys.shape[2], 2, -1)
        return backend(queries, context[..., 0, :], context[..., 1, :], mask), cache

    return attend


def attend_piecewise(
    rows: Queries, shapes: SamplerShapes, decoder: Decoder, backend: attention.Backend
) -> Attend:
    """For one CPU: copies a few rows' pages at a time, so that the copy stays in its cache."""
    mask_of, size = _masks(rows, shapes, decoder), shapes.page_size
    pages, offsets = _places(rows, size)
    context = (rows.pages[..., None] * size + jnp.arange(size)).reshape(len(pages), -1)

    def attend(
        queries: jax.Array, keys: jax.Array, values: jax.Array, cache: jax.Array, layer: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        heads = 2 * keys.shape[2]
        starts = (layer * heads + jnp.arange(heads)) * shapes.pages * size
        written = (pages * size + offsets)[..., None] + starts
        entries = jnp.concatenate([keys, values], axis=2)
        cache = cache.at[written].set(entries, mode="promise_in_bounds")

        def one_row(row: tuple[jax.Array, ...]) -> jax.Array:
            asking, where, visible = row
            keys, values = (
                cache.at[half[:, None] + where].get(mode="promise_in_bounds").swapaxes(0, 1)
                for half in jnp.split(starts, 2)
            )
            return backend(asking[None], keys[None], values[None], visible[None])[0]

        row_bytes = context.shape[1] * heads * cache.shape[1] * cache.dtype.itemsize
        together = math.gcd(len(pages), bucket(_PIECE_BYTES // row_bytes, 1))
        return jax.lax.map(one_row, (queries, context, mask_of(layer)), batch_size=together), cache

    return attend


def attend_paged(rows: Queries, shapes: SamplerShapes, decoder: Decoder) -> Attend:
    """Reads the pages in place with the TPU's kernel. Each row is one query over one path."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    count, width = rows.pages.shape
    axis = sharding.head_axis(decoder.architecture.kv_heads, decoder.mesh)
    heads = PartitionSpec(None, axis)

    windows = decoder.architecture.windows
    distinct = list(dict.fromkeys(windows))

    def kernel(
        window: int | None,
        queries: jax.Array,
        cache: jax.Array,
        lengths: jax.Array,
        pages: jax.Array,
    ) -> jax.Array:
        return ragged_paged_attention(
            *(queries, cache, lengths, pages, jnp.arange(count + 1), jnp.array([count])),
            sm_scale=queries.shape[-1] ** -0.5,
            sliding_window=window,
            num_kv_pages_per_block=min(width, shapes.pages_for(1024)),
            num_queries_per_block=min(count, 8),
        )

    kernels = [  # The kernel's window is fixed when it is compiled.
        jax.shard_map(
            functools.partial(kernel, window),
            mesh=decoder.mesh,
            in_specs=(heads, PartitionSpec(None, None, axis), PartitionSpec(), PartitionSpec()),
            out_specs=heads,
            check_vma=False,
        )
        for window in distinct
    ]

    def attend(
        queries: jax.Array, keys: jax.Array, values: jax.Array, cache: jax.Array, layer: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        cache = _write(cache, keys, values, rows, layer * shapes.pages)
        lengths = jnp.maximum(rows.nodes[:, 0], 0) + 1
        which = jnp.array([distinct.index(window) for window in windows])[layer]
        pages = layer * shapes.pages + rows.pages
        mixed = jax.lax.switch(which, kernels, queries[:, 0], cache, lengths, pages)
        return mixed[:, None], cache

    return attend


def _masks(
    rows: Queries, shapes: SamplerShapes, decoder: Decoder
) -> Callable[[jax.Array], jax.Array]:
    """A function from a layer's index to its mask over the tokens of the rows' pages."""
    size = shapes.page_size
    ends = jnp.repeat(rows.ends * size, size, axis=1)
    depths = attention.tree_depths(rows.ends)[..., None] * size + jnp.arange(size)
    nodes = jnp.maximum(rows.nodes, 0)
    return attention.layer_masks(
        decoder.architecture.windows, nodes, ends, depths.reshape(ends.shape)
    )


def _places(rows: Queries, page_size: int) -> tuple[jax.Array, jax.Array]:
    """The page, and the place in it, of each query's own key and value."""
    index, offset = jnp.divmod(jnp.maximum(rows.nodes, 0), page_size)
    pages = jnp.take_along_axis(rows.pages, index, axis=1)
    return jnp.where(rows.nodes < 0, SCRATCH_PAGE, pages), offset


def _read(cache: jax.Array, pages: jax.Array, decoder: Decoder) -> jax.Array:
    """`cache[pages]`. Unless a page is flat, the TPU compiler transposes the whole cache first."""

    def read(cache: jax.Array, pages: jax.Array) -> jax.Array:
        flat = cache.reshape(len(cache), -1, cache.shape[-1])
        return flat.at[pages].get(mode="promise_in_bounds").reshape(pages.shape + cache.shape[1:])

    axis = sharding.head_axis(decoder.architecture.kv_heads, decoder.mesh)
    specs = (PartitionSpec(None, None, axis), PartitionSpec())
    result = PartitionSpec(None, None, None, axis)
    return jax.shard_map(read, mesh=decoder.mesh, in_specs=specs, out_specs=result)(cache, pages)


def _write(
    cache: jax.Array, keys: jax.Array, values: jax.Array, rows: Queries, first_page: jax.Array
) -> jax.Array:
    pages, offset = _places(rows, cache.shape[1])
    entries = jnp.stack([keys, values], axis=3).reshape(*rows.nodes.shape, *cache.shape[2:])
    return cache.at[first_page + pages, offset].set(entries, mode="promise_in_bounds")
