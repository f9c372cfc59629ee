"""Puts the weights of named contestants on the devices, where new snapshots replace the old."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from mage_jax.errors import UserError
from mage_jax.models.blueprint import Blueprint, make_blueprint
from mage_jax.models.decoder import Variables
from mage_jax.population.pool import MIRROR, outsiders
from mage_jax.rollout.chat import same_vocabulary
from mage_jax.rollout.records import AGENT, Contestant
from mage_jax.runs import stored
from mage_jax.runs.experiment import Experiment
from mage_jax.runs.model import Model
from mage_jax.runs.workdir import Workdir
from mage_jax.settings import ModelSettings


class Policies:
    """The agent, its snapshots in `workdir`, and models from elsewhere."""

    def __init__(self, experiment: Experiment, model: Model, workdir: Workdir | None) -> None:
        self._experiment = experiment
        self._model = model
        self._workdir = workdir
        self._resident: dict[str, Variables] = {}

    def load(self, contestants: Iterable[Contestant], trained: Any) -> dict[str, Variables]:
        """The sampler's variables for the models among `contestants`. `trained` is the agent's."""
        names = {each.name for each in contestants if not each.scripted}
        current = names & {AGENT.name, MIRROR.name}
        if snapshots := {name for name in names if name.startswith("snapshot:")}:
            for name in [each for each in self._resident if each.startswith("snapshot:")]:
                if name not in snapshots:
                    del self._resident[name]
        for name in sorted(names - current - self._resident.keys()):
            self._resident[name] = self._read(name)
        agent = dict.fromkeys(current, self._model.policy(trained)) if current else {}
        return {name: self._resident[name] for name in names - current} | agent

    def check(self) -> None:
        """Loads each model from elsewhere that the config names, so that a bad one fails now."""
        self.load(outsiders(self._experiment.settings), None)

    def _read(self, name: str) -> Variables:
        kind, _, where = name.partition(":")
        if kind == "snapshot":
            if not (self._workdir and where.isdigit()):
                raise UserError(f"The opponent '{name}' needs a --workdir, and a step after ':'.")
            layout = self._model.trained_layout()
            return self._model.policy(stored.read_snapshot(self._workdir, layout, int(where)))
        try:
            params = self._read_run(where) if kind == "run" else self._read_pretrained(where)
        except UserError as error:
            raise UserError(f"The opponent '{name}' cannot play. {error}") from error
        return {"params": self._model.placement.to_sampler("params", params)}

    def _read_run(self, where: str) -> Any:
        location, at, step = where.rpartition("@")
        pinned = bool(at) and step.isdigit()
        workdir = Workdir(location if pinned else where)
        theirs = workdir.read_settings()
        model = self._foreign_model(theirs.model, theirs.seed, workdir.read_blueprint())
        layout = model.trained_layout()
        return model.merged(stored.read_weights(workdir, layout, int(step) if pinned else None)[0])

    def _read_pretrained(self, source: str) -> Any:
        ours, theirs = self._experiment.settings, ModelSettings(source=source)
        blueprint = make_blueprint(dataclasses.replace(ours, model=theirs), self._experiment.game)
        return self._foreign_model(theirs, ours.seed, blueprint).untrained()

    def _foreign_model(self, theirs: ModelSettings, seed: int, blueprint: Blueprint) -> Model:
        ours = self._experiment
        shape = dataclasses.asdict(blueprint.architecture)
        for name, value in dataclasses.asdict(ours.blueprint.architecture).items():
            if name != "max_positions" and shape[name] != value:
                raise UserError(f"Its {name} is {shape[name]}, but the agent's is {value}.")
        if not same_vocabulary(blueprint.chat, ours.blueprint.chat):
            raise UserError("Its tokenizer differs from the agent's.")
        settings = dataclasses.replace(ours.settings, model=theirs, seed=seed)
        return Model(dataclasses.replace(ours, settings=settings, blueprint=blueprint))
