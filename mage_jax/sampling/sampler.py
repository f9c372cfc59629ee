"""A host's sampler: its KV cache, which is allocated once and lent to one scheduler at a time."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.models import sharding
from mage_jax.models.decoder import Variables
from mage_jax.sampling.cache import cache_layout
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.sampling.programs import SamplerSpec
from mage_jax.sampling.scheduler import Device, Scheduler
from mage_jax.tokens.chat import Codec


class Sampler:
    """Holds the KV cache. `writable` says for each token whether free text may use it."""

    def __init__(self, spec: SamplerSpec, writable: np.ndarray, codec: Codec) -> None:
        self._codec = codec
        layout = cache_layout(spec.decoder, spec.shapes)
        self._device = Device(
            spec,
            jax.device_put(writable, sharding.replicated(spec.decoder.mesh)),
            jnp.zeros(layout.shape, layout.dtype, device=layout.sharding),
        )

    def serving(self, policies: Mapping[str, Variables], options: SamplingOptions) -> Scheduler:
        """A scheduler for these weights, by policy name. It replaces any earlier one.

        It starts with no cached prefix, and the weights are freed with it.
        """
        return Scheduler(self._device, self._codec, policies, options)
