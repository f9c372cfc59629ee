"""The KV cache: its sizes, and the plain back end, which suits any devices."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from mage_jax.config.settings import Settings
from mage_jax.errors import UserError
from mage_jax.forest import bucket
from mage_jax.models import attention, products, sharding
from mage_jax.models.attention import KERNEL_MULTIPLE
from mage_jax.models.decoder import Attend, Decoder, Variables
from mage_jax.sampling.pages import SCRATCH_PAGE

# A page of one token shares every prefix. Accelerators want longer runs of memory.
_PAGE_SIZES = {"cpu": 1, "gpu": 16, "tpu": 128}
# Below this many multiplications a call costs the same whatever its size, so a small model gets
# large buckets, and compiles few programs.
_LEAST_WORK = 2**24
# A CPU computes masked scores too, so it prefills in short rows that each read only their own past.
_CPU_ROW_TOKENS = 128
# A large model's token takes a CPU far longer than a call does, so long rounds would only idle.
_CPU_ROUND_TOKENS = 2


@dataclasses.dataclass(frozen=True)
class SamplerShapes:
    """The sizes of one replica's cache and calls, in tokens unless they are named otherwise.

    Attributes:
      pages: In each layer of the cache, with the scratch page.
      rows: The most responses that decode at once.
      prefill_rows: How many rows of `row_tokens` queries fill a prefill call.
      least_rows: The smallest bucket of rows, and of a prefill call's queries.
      least_tokens: Queries and contexts come in multiples of this.
      most_pages: How far `pages` may grow for longer sequences, unless one alone needs more.
    """

    page_size: int
    pages: int
    rows: int
    sequence_tokens: int
    prefill_rows: int
    row_tokens: int
    round_tokens: int
    least_rows: int
    least_tokens: int
    most_pages: int = 0

    @property
    def full_rows(self) -> int:
        """How many sequences of full length can decode at once."""
        return min(self.rows, (self.pages - 1) // self.pages_for(self.sequence_tokens))

    def holding(self, tokens: int) -> "SamplerShapes":
        """The shapes for sequences of so many `tokens`. They double, so that few are compiled."""
        sequence = self.sequence_tokens
        while sequence < tokens:
            sequence *= 2
        one = self.pages_for(sequence)
        pages = max(self.pages, min(self.rows * one + 1, self.most_pages))
        if pages <= one:  # The cache has a limit, which sequences may then fill.
            pages = max(pages, self.pages_for(tokens) + 1)
            sequence = (pages - 1) * self.page_size
        return dataclasses.replace(self, sequence_tokens=sequence, pages=pages)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def query_bucket(self, tokens: int) -> int:
        return min(bucket(tokens, max(self.least_rows, self.least_tokens)), self.row_tokens)

    def context_bucket(self, pages: int, queries: int = 0) -> int:
        """Powers of two and the sizes halfway between, so at most a third is padding."""
        least = self.pages_for(bucket(queries, self.least_tokens))
        width = bucket(pages, least)
        return width * 3 // 4 if width >= 4 * least and pages <= width * 3 // 4 else width

    def prefill_context(self, path_pages: int) -> int:
        """The most pages that a prefill row attends over. More would be mostly masked."""
        return path_pages + self.pages_for(2 * self.row_tokens)

    def row_bucket(self, rows: int) -> int:
        return min(bucket(rows, self.least_rows), self.rows)

    def decode_context(self, pages: int) -> int:
        """The bucket of `pages`, but no wider than one sequence needs."""
        longest, width = self.pages_for(self.sequence_tokens), self.context_bucket(pages)
        return longest if pages <= longest < width else width


def choose_shapes(
    settings: Settings, decoder: Decoder, replicas: int, sequence: int, room: int
) -> SamplerShapes:
    """The shapes that suit `settings` on the devices of `decoder`, one of a host's `replicas`.

    Args:
      sequence: The length of a prompt and its response to start with.
      room: The most tokens of the host's cache, unless the settings give its size.
    """
    sampler = settings.sampler
    platform = sharding.platform(decoder.mesh)
    page_size = _PAGE_SIZES[platform]
    least = 32 if platform == "cpu" else KERNEL_MULTIPLE
    sequence_pages = -(-sequence // page_size)
    most_pages = -(-(sampler.cache_tokens or room) // page_size)
    pages = most_pages if sampler.cache_tokens else min(sampler.rows * sequence_pages, most_pages)
    if sampler.cache_tokens and pages < sequence_pages:
        raise UserError(
            f"sampler.cache_tokens is {sampler.cache_tokens}, but one prompt and response can take"
            f" {sequence}. Raise it, or set it to 0."
        )
    prefill_tokens = -(-sampler.prefill_tokens // least) * least
    row_tokens = min(prefill_tokens, _CPU_ROW_TOKENS) if platform == "cpu" else prefill_tokens
    slow = is_slow(decoder)
    return SamplerShapes(
        page_size=page_size,
        pages=max(pages // replicas, sequence_pages) + 1,
        rows=-(-sampler.rows // replicas),
        sequence_tokens=sequence,
        prefill_rows=prefill_tokens // row_tokens,
        row_tokens=row_tokens,
        round_tokens=min(sampler.round_tokens, _CPU_ROUND_TOKENS) if slow else sampler.round_tokens,
        least_rows=bucket(_LEAST_WORK // decoder.architecture.layer_parameters, least // 4),
        least_tokens=least,
        most_pages=most_pages // replicas + 1,
    )


def is_slow(decoder: Decoder) -> bool:
    """Whether it is a large model on a CPU, where calls and compiling cost little beside work."""
    on_cpu = sharding.platform(decoder.mesh) == "cpu"
    return on_cpu and decoder.architecture.layer_parameters > _LEAST_WORK


@flax.struct.dataclass
class Queries:
    """Tokens to compute, in rows that each attend over a forest of pages (see `forest`)."""

    tokens: jax.Array  # [B, T]
    positions: jax.Array  # [B, T]
    nodes: jax.Array  # [B, T] The token's index in its row's context; −1 is padding.
    pages: jax.Array  # [B, W] The context, depth first.
    ends: jax.Array  # [B, W] One past each page's last descendant.


def masks(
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


def places(rows: Queries, page_size: int) -> tuple[jax.Array, jax.Array]:
    """The page, and the place in it, of each query's own key and value."""
    index, offset = jnp.divmod(jnp.maximum(rows.nodes, 0), page_size)
    pages = jnp.take_along_axis(rows.pages, index, axis=1)
    return jnp.where(rows.nodes < 0, SCRATCH_PAGE, pages), offset


@dataclasses.dataclass(frozen=True)
class CacheBackend:
    """Owns the cache's layout, its writes and the attention over it. It must be hashable.

    The cache is one array for all layers, so that a scan over them updates it in place. Here it is
    [L·P, page size, 2·K, E], with keys and values interleaved by head.

    Attributes:
      name: What decoding's attention is called in messages.
      in_place: Whether decoding reads only each row's own tokens, however wide its table of pages.
      row_by_row: Whether prefill copies one row's context at a time, so more rows cost no memory.
    """

    name: ClassVar[str] = "plain attention over copied pages"
    in_place: ClassVar[bool] = False
    row_by_row: ClassVar[bool] = False

    def layout(self, decoder: Decoder, shapes: SamplerShapes) -> jax.ShapeDtypeStruct:
        """The cache's shape, type and sharding."""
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
        """The cache with the `keys` and `values` [B, T, K, E] of `rows` in their places."""
        pages, offset = places(rows, shapes.page_size)
        entries = jnp.stack([keys, values], axis=3).reshape(*rows.nodes.shape, *cache.shape[2:])
        return cache.at[layer * shapes.pages + pages, offset].set(entries, mode="promise_in_bounds")

    def prefill(
        self, decoder: Decoder, shapes: SamplerShapes, rows: Queries, backend: attention.Backend
    ) -> Attend:
        """Attends with `backend`, for any number of queries a row."""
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
        """Attends for the latest token of each response."""
        return self.prefill(decoder, shapes, rows, attention.plain)

    def for_decoding(
        self, decoder: Decoder, policies: Mapping[str, Variables]
    ) -> Callable[[str], Variables]:
        """A function from a policy's name to its weights as decoding wants them laid out."""
        return policies.__getitem__

    def open_logits(self, hidden: jax.Array, head: jax.Array, writable: Any) -> jax.Array:
        """`products.open_logits`, arranged for a few rows on this kind of device."""
        return products.open_logits(hidden, head, writable)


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
