"""An experiment's model on this machine's devices: its starting weights, and policies from it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.learning.gradient import Constants
from mage_jax.models import hub, safetensors_io, sharding, weights
from mage_jax.models.blueprint import starts_at_random
from mage_jax.models.decoder import Variables
from mage_jax.runs.experiment import Experiment
from mage_jax.runs.placement import place


class Model:
    """`trained` weights are the adapter under LoRA, and otherwise all of them.

    Attributes:
      writable: For each row of the output matrix, whether free text may use that token.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._settings, self._blueprint = experiment.settings, experiment.blueprint
        architecture, codec = self._blueprint.architecture, experiment.codec
        self.placement = place(
            self._settings, architecture, codec.stop_tokens, jax.devices(), jax.local_devices()
        )
        self._decoder = self.placement.objective.decoder
        self._collection = self.placement.objective.collection
        self.writable = np.zeros(architecture.vocabulary, bool)
        self.writable[np.array(codec.open_tokens(self._settings.rollout))] = True

    def trained_layout(self) -> Any:
        return weights.layout(self._decoder, self._collection)

    def untrained(self) -> Any:
        """The `trained` weights before the first step."""
        if self._collection == "adapter":
            return weights.random_weights(self._decoder, "adapter", self._settings.seed)
        return self._starting_params(jnp.float32)

    def constants(self) -> Constants:
        needed = self.placement.objective.needs_starting
        where = sharding.replicated(self._decoder.mesh)
        writable = jax.make_array_from_callback(
            self.writable.shape, where, self.writable.__getitem__
        )
        return Constants(self._frozen if needed else None, writable)

    def policy(self, trained: Any) -> Variables:
        """The sampler's own copy of the variables, which no later update can change or free."""
        copy = {self._collection: self.placement.to_sampler(self._collection, trained)}
        return {"params": self._sampler_base} | copy if self._collection == "adapter" else copy

    def merged(self, trained: Any) -> Any:
        """The policy as plain `params`, with any adapter added in."""
        if self._collection == "params":
            return trained
        return weights.merge_adapter(self._decoder, self._starting_params(jnp.float32), trained)

    @functools.cached_property
    def _frozen(self) -> Any:
        return self._starting_params(self._decoder.dtype)

    @functools.cached_property
    def _sampler_base(self) -> Any:
        if self._decoder.mesh == self.placement.engine.decoder.mesh:
            return self._frozen
        return self.placement.to_sampler("params", self._frozen)

    def _starting_params(self, dtype: Any) -> Any:
        model = self._settings.model
        if starts_at_random(model):
            return weights.random_weights(self._decoder, "params", self._settings.seed, dtype)
        folder = hub.fetch(model.source, hub.WEIGHT_FILES, self._blueprint.revision)
        return safetensors_io.load_params(folder, weights.layout(self._decoder, "params", dtype))
