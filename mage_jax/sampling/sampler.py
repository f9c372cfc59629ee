"""A host's sampler: its KV caches, which are allocated once and lent to one scheduler at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mage_jax.models import sharding
from mage_jax.models.decoder import Variables
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.sampling.programs import SamplerSpec
from mage_jax.sampling.replicas import Replicas
from mage_jax.sampling.scheduler import Device, Scheduler
from mage_jax.tokens.chat import Codec


class Sampler:
    """Holds each replica's KV cache. `writable` says for each token if free text may use it."""

    def __init__(self, spec: SamplerSpec, writable: np.ndarray, codec: Codec) -> None:
        self._codec = codec
        self._devices = [_allocate(each, writable) for each in spec.replicas]
        self.rows = spec.shapes.rows * len(self._devices)

    def serving(
        self, policies: Mapping[str, Variables], options: SamplingOptions
    ) -> Scheduler | Replicas:
        """A scheduler for these weights, by policy name. It replaces any earlier one.

        It starts with no cached prefix, and the weights are freed with it.
        """
        if len(self._devices) == 1:
            return Scheduler(self._devices[0], self._codec, policies, options)
        return Replicas(
            [
                Scheduler(each, self._codec, _views(policies, each.spec.decoder.mesh), options)
                for each in self._devices
            ]
        )


def _allocate(spec: SamplerSpec, writable: np.ndarray) -> Device:
    layout = spec.cache_layout
    return Device(
        spec,
        jax.device_put(writable, sharding.replicated(spec.decoder.mesh)),
        jnp.zeros(layout.shape, layout.dtype, device=layout.sharding),
    )


def _views(policies: Mapping[str, Variables], mesh: Mesh) -> dict[str, Variables]:
    """One replica's part of weights that lie on all. What the policies share stays shared."""
    trees: dict[int, Any] = {id(tree): tree for each in policies.values() for tree in each.values()}
    views = {key: sharding.part_on(mesh, tree) for key, tree in trees.items()}
    return {
        name: {collection: views[id(tree)] for collection, tree in variables.items()}
        for name, variables in policies.items()
    }
