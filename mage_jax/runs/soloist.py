"""Serves one meta-episode at a time in this process, for the terminal and for notebooks."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ml_collections import ConfigDict

from mage_jax.rollout.players import Playing
from mage_jax.rollout.records import AGENT, Contestant
from mage_jax.runs import stored
from mage_jax.runs.experiment import check_scripts
from mage_jax.runs.model import Model
from mage_jax.runs.policies import Policies
from mage_jax.runs.workdir import Workdir
from mage_jax.sampling.drawing import Drawing
from mage_jax.sampling.sampler import Sampler

T = TypeVar("T")


class Soloist:
    """A run's agent, and any `opponents`, behind a sampler that decodes as evaluation does."""

    def __init__(
        self,
        workdir: str | os.PathLike,
        config: ConfigDict | None = None,
        step: int | None = None,
        opponents: Sequence[Contestant] = (),
    ) -> None:
        folder = Workdir(workdir)
        self.experiment = stored.open_experiment(
            folder, stored.settings_for_playing(folder, config)
        )
        check_scripts(self.experiment.game, opponents)
        model = Model(self.experiment)
        trained, _ = stored.read_weights(folder, model.trained_layout(), step)
        self._policies = Policies(self.experiment, model, folder).load([AGENT, *opponents], trained)
        self._sampler = Sampler(model.placement.engine, model.writable)

    def finish(self, playing: Playing[T], before_response: Callable[[], None] = lambda: None) -> T:
        """Answers each request of `playing`, and returns its result."""
        how = self.experiment.settings.eval
        response: Any = None
        with self._sampler.serving(self._policies, Drawing(how.temperature, how.top_k, how.top_p)):
            while True:
                try:
                    request = playing.send(response)
                except StopIteration as stop:
                    return stop.value
                before_response()
                (response,) = self._sampler.complete([request])
