"""The back ends for GPUs, whose decoding copies neither keys and values nor weights."""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from mage_jax.models import weights
from mage_jax.models.decoder import Attend, Decoder, Variables
from mage_jax.sampling.backends import gpu_loop
from mage_jax.sampling.backends.gathered import Gathered, per_device
from mage_jax.sampling.cache import CacheBackend, Queries
from mage_jax.sampling.shapes import SamplerShapes


@dataclasses.dataclass(frozen=True)
class InPlace(Gathered):
    """Decoding reads the pages where they lie. Each row is one query over one path."""

    name: ClassVar[str] = "XLA's loop over the pages in use"
    in_place: ClassVar[bool] = True

    def fallback(self) -> CacheBackend:
        return Gathered()

    def attend(self, *arrays: jax.Array) -> jax.Array:
        """See `gpu_loop.attend`."""
        return gpu_loop.attend(*arrays)

    def decode(self, decoder: Decoder, shapes: SamplerShapes, rows: Queries) -> Attend:
        kernel = per_device(self.attend, decoder, 3)
        windows = [window or shapes.sequence_tokens for window in decoder.architecture.windows]
        stops = rows.nodes[:, 0] + 1  # So a row that is done, or is padding, reads nothing.

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, layer: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            cache = self.write(shapes, rows, keys, values, cache, layer)
            starts = jnp.maximum(stops - jnp.array(windows)[layer], 0)
            pages = layer * shapes.pages + rows.pages
            return kernel(queries[:, 0], cache, pages, starts, stops)[:, None], cache

        return attend

    def for_decoding(
        self, decoder: Decoder, policies: Mapping[str, Variables]
    ) -> Callable[[str], Variables]:
        """An adapter stays apart, as bfloat16 would round it away. Policies share their base."""
        copies: dict[int, Any] = {}

        def split(collection: str, tree: Any) -> Any:
            if id(tree) not in copies:
                copies[id(tree)] = weights.split_layers(decoder, collection, tree)
            return copies[id(tree)]

        return lambda name: {each: split(each, tree) for each, tree in policies[name].items()}


@dataclasses.dataclass(frozen=True)
class Triton(InPlace):
    """`InPlace` with one kernel a layer, where the loop takes a dozen for every turn.

    Attributes:
      interpret: Whether Pallas's interpreter runs the kernel, as it must on a CPU.
    """

    name: ClassVar[str] = "the Triton paged kernel"
    interpret: bool = False

    def fallback(self) -> CacheBackend:
        return InPlace()

    def attend(self, *arrays: jax.Array) -> jax.Array:
        from mage_jax.sampling.backends import gpu_kernel

        return gpu_kernel.attend(*arrays, interpret=self.interpret)


def has_triton() -> bool:
    """Whether this JAX has Pallas's Triton back end, which 0.12.2 removed."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None
