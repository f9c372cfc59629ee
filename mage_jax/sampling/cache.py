"""The KV cache's seam: what a back end must do, and the rows that it is given."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import flax.struct
import jax
import jax.numpy as jnp

from mage_jax.models import attention
from mage_jax.models.decoder import Attend, Decoder, Variables
from mage_jax.sampling.pages import SCRATCH_PAGE
from mage_jax.sampling.shapes import SamplerShapes


@flax.struct.dataclass
class Queries:
    """Tokens to compute, in rows that each attend over a forest of pages (see `forest`)."""

    tokens: jax.Array  # [B, T]
    positions: jax.Array  # [B, T]
    nodes: jax.Array  # [B, T] The token's index in its row's context; −1 is padding.
    pages: jax.Array  # [B, W] The context, depth first.
    ends: jax.Array  # [B, W] One past each page's last descendant.


class CacheBackend(Protocol):
    """Owns the cache's layout, its writes and the attention over it. It must be hashable.

    The cache is one array for all layers, so that a scan over them updates it in place.
    """

    @property
    def name(self) -> str:
        """What decoding's attention is called in messages."""

    @property
    def in_place(self) -> bool:
        """Whether decoding reads only each row's own tokens, however wide its table of pages."""

    @property
    def row_by_row(self) -> bool:
        """Whether prefill copies one row's context at a time, so that more rows cost no memory."""

    def fallback(self) -> "CacheBackend | None":
        """What replaces this back end if its attention fails on the device."""

    def layout(self, decoder: Decoder, shapes: SamplerShapes) -> jax.ShapeDtypeStruct:
        """The cache's shape, type and sharding."""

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

    def prefill(
        self, decoder: Decoder, shapes: SamplerShapes, rows: Queries, backend: attention.Backend
    ) -> Attend:
        """Writes any number of queries a row, and attends with `backend`."""

    def decode(self, decoder: Decoder, shapes: SamplerShapes, rows: Queries) -> Attend:
        """Writes the latest token of each response, and attends."""

    def for_decoding(
        self, decoder: Decoder, policies: Mapping[str, Variables]
    ) -> Callable[[str], Variables]:
        """A function from a policy's name to its weights as decoding wants them laid out."""

    def open_logits(self, hidden: jax.Array, head: jax.Array, writable: Any) -> jax.Array:
        """`logits.open_logits`, arranged for a few rows on this kind of device."""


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
