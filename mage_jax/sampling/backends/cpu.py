"""The back end for one CPU, which reads pages in place or copies a few rows' at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from mage_jax.forest import bucket
from mage_jax.models import attention, logits, sharding, weights
from mage_jax.models.decoder import Attend, Decoder, Variables
from mage_jax.sampling.backends import cpu_in_place
from mage_jax.sampling.backends.gathered import Gathered
from mage_jax.sampling.cache import Queries, masks, places
from mage_jax.sampling.shapes import SamplerShapes

_PIECE_BYTES = 2**21
_FEW_ROWS = 16  # Up to here, transposing the logits costs less than repacking the output matrix.


@dataclasses.dataclass(frozen=True)
class Piecewise(Gathered):
    """The cache is [L · 2·K · P · page size, E], where each head's context is read in long runs.

    Attributes:
      unstacked: Whether decoding uses the copy that `weights.unstack` makes, and reads the
        cache in place. Both compile slowly, so they are for large models.
    """

    name: ClassVar[str] = "plain attention over a few rows at a time"
    row_by_row: ClassVar[bool] = True
    unstacked: bool = False

    def layout(self, decoder: Decoder, shapes: SamplerShapes) -> jax.ShapeDtypeStruct:
        model, where = decoder.architecture, sharding.replicated(decoder.mesh)
        vectors = model.layers * 2 * model.kv_heads * shapes.pages * shapes.page_size
        return jax.ShapeDtypeStruct((vectors, model.head_size), decoder.dtype, sharding=where)

    def write(
        self,
        shapes: SamplerShapes,
        rows: Queries,
        keys: jax.Array,
        values: jax.Array,
        cache: jax.Array,
        layer: jax.Array,
    ) -> jax.Array:
        pages, offsets = places(rows, shapes.page_size)
        written = (pages * shapes.page_size + offsets)[..., None] + _starts(shapes, keys, layer)
        entries = jnp.concatenate([keys, values], axis=2)
        return cache.at[written].set(entries, mode="promise_in_bounds")

    def prefill(
        self, decoder: Decoder, shapes: SamplerShapes, rows: Queries, backend: attention.Backend
    ) -> Attend:
        mask_of, context = masks(rows, shapes, decoder), _context(shapes, rows)

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, layer: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            cache = self.write(shapes, rows, keys, values, cache, layer)
            starts = _starts(shapes, keys, layer)

            def one_row(row: tuple[jax.Array, ...]) -> jax.Array:
                asking, where, visible = row
                keys, values = (
                    cache.at[half[:, None] + where].get(mode="promise_in_bounds").swapaxes(0, 1)
                    for half in jnp.split(starts, 2)
                )
                return backend(asking[None], keys[None], values[None], visible[None])[0]

            row_bytes = context.shape[1] * len(starts) * cache.shape[1] * cache.dtype.itemsize
            together = math.gcd(len(context), bucket(_PIECE_BYTES // row_bytes, 1))
            by_row = (queries, context, mask_of(layer))
            return jax.lax.map(one_row, by_row, batch_size=together), cache

        return attend

    def decode(self, decoder: Decoder, shapes: SamplerShapes, rows: Queries) -> Attend:
        """Responses that share a row copy its pages, since that one copy serves them all."""
        group = decoder.architecture.heads // decoder.architecture.kv_heads
        alone = rows.tokens.shape[1] == 1
        if not (self.unstacked and alone and group <= cpu_in_place.MOST_GROUPED_HEADS):
            return super().decode(decoder, shapes, rows)
        mask_of, context = masks(rows, shapes, decoder), _context(shapes, rows)

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, layer: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            cache = self.write(shapes, rows, keys, values, cache, layer)
            starts, mask = _starts(shapes, keys, layer), mask_of(layer)[:, 0]
            return cpu_in_place.attend(queries[:, 0], cache, starts, context, mask)[:, None], cache

        return attend

    def for_decoding(
        self, decoder: Decoder, policies: Mapping[str, Variables]
    ) -> Callable[[str], Variables]:
        if not self.unstacked:
            return policies.__getitem__
        return functools.cache(lambda name: weights.unstack(decoder, policies[name]))

    def open_logits(self, hidden: jax.Array, head: jax.Array, writable: Any) -> jax.Array:
        few = math.prod(hidden.shape[:-1]) <= _FEW_ROWS
        return logits.open_logits(hidden, head, writable, head_first=self.unstacked and few)


def _context(shapes: SamplerShapes, rows: Queries) -> jax.Array:
    """[B, S] The place of each token of the rows' pages, within a head's run of vectors."""
    size = shapes.page_size
    return (rows.pages[..., None] * size + jnp.arange(size)).reshape(len(rows.pages), -1)


def _starts(shapes: SamplerShapes, keys: jax.Array, layer: jax.Array) -> jax.Array:
    """Where the layer's run of vectors starts, for each head's keys and then each head's values."""
    heads = 2 * keys.shape[2]
    return (layer * heads + jnp.arange(heads)) * shapes.pages * shapes.page_size
