"""The starting model on this machine's devices, and the policies that are made from it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.config.settings import Settings
from mage_jax.devices.placement import Placement
from mage_jax.games.protocol import Game
from mage_jax.learning.gradient import Constants
from mage_jax.models import safetensors_io, sharding, weights
from mage_jax.models.decoder import Variables
from mage_jax.models.hub import ModelFiles
from mage_jax.models.spec import ModelSpec, pretrained_spec, random_spec, starts_at_random
from mage_jax.rollout.probing import probe_game
from mage_jax.tokens.chat import Codec

_PROBED_EPISODES = 256
_MOST_ACTION_TOKENS = 256


def make_spec(settings: Settings, game: Game, files: ModelFiles) -> ModelSpec:
    """The spec of `settings.model`. A model that starts at random gets a tokenizer for `game`."""
    model, rollout = settings.model, settings.rollout
    if not starts_at_random(model):
        return pretrained_spec(files, thinking=model.thinking and not rollout.constrained)
    probed = probe_game(game, rollout, _PROBED_EPISODES)
    lines = (block for turn in probed for block in turn.wording.blocks())
    actions = sorted({action for turn in probed for action in turn.actions})
    return random_spec(model, lines, [*rollout.note_words, *actions[:_MOST_ACTION_TOKENS]])


class ModelWeights:
    """Loads a model's weights. `trained` ones are the adapter under LoRA, and otherwise all.

    Attributes:
      writable: For each row of the output matrix, whether free text may use that token.
    """

    def __init__(
        self, settings: Settings, files: ModelFiles, codec: Codec, placement: Placement
    ) -> None:
        self.placement = placement
        self._settings = settings
        self._files = files
        self._decoder = placement.learner.decoder
        self._collection = placement.learner.collection
        open_tokens = codec.open_tokens(settings.rollout.constrained, settings.rollout.note_words)
        self.writable = np.zeros(self._decoder.architecture.vocabulary, bool)
        self.writable[np.array(open_tokens)] = True

    def trained_layout(self) -> Any:
        """The shape and sharding of each `trained` weight."""
        return weights.layout(self._decoder, self._collection)

    def untrained(self) -> Any:
        """The `trained` weights before the first step."""
        if self._collection == "adapter":
            return weights.random_weights(self._decoder, "adapter", self._settings.seed)
        return self._starting_params(jnp.float32)

    def constants(self) -> Constants:
        """The arrays that the learner reads and never changes."""
        needed = self.placement.learner.needs_starting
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
        if self._decoder.mesh == self.placement.sampler.decoder.mesh:
            return self._frozen
        return self.placement.to_sampler("params", self._frozen)

    def _starting_params(self, dtype: Any) -> Any:
        model = self._settings.model
        if starts_at_random(model):
            return weights.random_weights(self._decoder, "params", self._settings.seed, dtype)
        folder = self._files.weights_folder
        return safetensors_io.load_params(folder, weights.layout(self._decoder, "params", dtype))
