"""The back end for TPUs, which decodes with JAX's ragged paged attention."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from mage_jax.models import sharding
from mage_jax.models.decoder import Attend, Decoder
from mage_jax.sampling.cache import Gathered, Queries, SamplerShapes, per_device


@dataclasses.dataclass(frozen=True)
class Paged(Gathered):
    """Decoding reads the pages in place. Each row is one query over one path."""

    name: ClassVar[str] = "the TPU's paged kernel"
    in_place: ClassVar[bool] = True

    def decode(self, decoder: Decoder, shapes: SamplerShapes, rows: Queries) -> Attend:
        from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

        count, width = rows.pages.shape
        windows = decoder.architecture.windows
        distinct = list(dict.fromkeys(windows))

        def kernel(
            window: int | None, queries: jax.Array, cache: Any, lengths: Any, pages: Any
        ) -> jax.Array:
            return ragged_paged_attention(
                *(queries, cache, lengths, pages, jnp.arange(count + 1), jnp.array([count])),
                sm_scale=queries.shape[-1] ** -0.5,
                sliding_window=window,
                num_kv_pages_per_block=min(width, shapes.pages_for(1024)),
                num_queries_per_block=min(count, 8),
            )

        # The kernel's window is fixed when it is compiled.
        kernels = [per_device(functools.partial(kernel, each), decoder, 2) for each in distinct]

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, layer: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            cache = self.write(shapes, rows, keys, values, cache, layer)
            lengths = jnp.maximum(rows.nodes[:, 0], 0) + 1
            which = jnp.array([distinct.index(window) for window in windows])[layer]
            pages = layer * shapes.pages + rows.pages
            mixed = jax.lax.switch(which, kernels, queries[:, 0], cache, lengths, pages)
            return mixed[:, None], cache

        return attend


def tiles(decoder: Decoder) -> bool:
    """Whether a device's share of a page has a shape that the paged kernel can take."""
    shape, mesh = decoder.architecture, decoder.mesh
    split = mesh.shape["tensor"] if sharding.head_axis(shape.kv_heads, mesh) else 1
    words = 2 * shape.kv_heads // split * jnp.dtype(decoder.dtype).itemsize // 4
    return shape.head_size % 128 == 0 and (words in (1, 2, 4) or words % 8 == 0)
