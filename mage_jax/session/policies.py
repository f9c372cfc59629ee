"""Puts the weights of contestants on the devices, where new snapshots replace the old."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from mage_jax.config.sections.model import ModelSettings
from mage_jax.config.settings import Settings
from mage_jax.devices.placement import place
from mage_jax.errors import UserError
from mage_jax.games.loading import LoadedGame
from mage_jax.models.decoder import Variables
from mage_jax.models.hub import ModelFiles
from mage_jax.models.spec import ModelSpec
from mage_jax.population.pool import outsiders
from mage_jax.rollout.contestants import (
    Contestant,
    CurrentPolicy,
    Model,
    OtherRun,
    Pretrained,
    Snapshot,
)
from mage_jax.session.sources import files_of
from mage_jax.session.weights import ModelWeights, make_spec
from mage_jax.tokens.chat import Codec, same_vocabulary
from mage_jax.workdir import reading
from mage_jax.workdir.layout import Workdir


@dataclasses.dataclass
class Policies:
    """Loads the agent, its snapshots in `workdir`, and models from elsewhere."""

    settings: Settings
    games: Mapping[str, LoadedGame]
    spec: ModelSpec
    weights: ModelWeights
    workdir: Workdir | None
    _resident: dict[Model, Variables] = dataclasses.field(default_factory=dict)

    def load(self, contestants: Iterable[Contestant], trained: Any) -> dict[str, Variables]:
        """The sampler's variables for each model among `contestants`, by name.

        Args:
          trained: The agent's current weights.
        """
        models = {each for each in contestants if isinstance(each, Model)}
        current = {each for each in models if isinstance(each, CurrentPolicy)}
        if any(isinstance(each, Snapshot) for each in models):
            for each in self._resident.keys() - models:
                if isinstance(each, Snapshot):
                    del self._resident[each]
        # In one order on every host, since they copy weights together.
        for each in sorted(models - current - self._resident.keys(), key=lambda each: each.name):
            self._resident[each] = self._read(each)
        loaded = {each.name: self._resident[each] for each in models - current}
        if current:
            loaded |= dict.fromkeys((each.name for each in current), self.weights.policy(trained))
        return loaded

    def check(self) -> None:
        """Loads each model from elsewhere that the config names, so that a bad one fails now."""
        self.load(outsiders(self.settings), None)

    def _read(self, model: Model) -> Variables:
        if isinstance(model, Snapshot):
            if not self.workdir:
                raise UserError(f"The opponent '{model.name}' needs a --workdir.")
            layout = self.weights.trained_layout()
            return self.weights.policy(reading.read_snapshot(self.workdir, layout, model.step))
        assert isinstance(model, OtherRun | Pretrained)
        try:
            params = self._read_run(model) if isinstance(model, OtherRun) else self._read_hub(model)
        except UserError as error:
            raise UserError(f"The opponent '{model.name}' cannot play. {error}") from error
        return {"params": self.weights.placement.to_sampler("params", params)}

    def _read_run(self, run: OtherRun) -> Any:
        workdir = Workdir(run.workdir)
        theirs, spec = workdir.read_settings(), workdir.read_spec()
        settings = dataclasses.replace(self.settings, model=theirs.model, seed=theirs.seed)
        weights = self._foreign(settings, spec, files_of(theirs.model, spec))
        trained, _ = reading.read_weights(workdir, weights.trained_layout(), run.step)
        return weights.merged(trained)

    def _read_hub(self, model: Pretrained) -> Any:
        settings = dataclasses.replace(self.settings, model=ModelSettings(source=model.source))
        files = ModelFiles(model.source)
        return self._foreign(settings, make_spec(settings, self.games, files), files).untrained()

    def _foreign(self, settings: Settings, spec: ModelSpec, files: ModelFiles) -> ModelWeights:
        """The weights of another model, provided that the agent's sampler can run them."""
        shape = dataclasses.asdict(spec.architecture)
        for name, value in dataclasses.asdict(self.spec.architecture).items():
            if name != "max_positions" and shape[name] != value:
                raise UserError(f"Its {name} is {shape[name]}, but the agent's is {value}.")
        if not same_vocabulary(spec.chat, self.spec.chat):
            raise UserError("Its tokenizer differs from the agent's.")
        devices = (jax.devices(), jax.local_devices())
        placement = place(settings, spec.architecture, spec.chat.stop_tokens, *devices)
        return ModelWeights(settings, files, Codec(self.spec.chat), placement)
