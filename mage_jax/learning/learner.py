"""Feeds a step's mini-batches through the pure update, and holds the state in between."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from mage_jax.config.sections.learning import OptimizerSettings
from mage_jax.errors import RunError
from mage_jax.learning import objectives, packing, update
from mage_jax.learning.batch import Batch
from mage_jax.learning.gradient import Constants, LearnerSpec
from mage_jax.learning.optimizers import Rates
from mage_jax.models import sharding

_MOST_SKIPS_IN_A_ROW = 3
_PER_TOKEN = ("loss", "entropy", "kl", "approx_kl", "clip_fraction")
_GAPS = ("logprob_gap", "logprob_gap_mean")


@dataclasses.dataclass
class Learner:
    """Holds the training state, and takes optimiser steps on it.

    Attributes:
      updating: Whether `learn` has begun to change the state, and not finished.
    """

    spec: LearnerSpec
    optimizer: OptimizerSettings
    rows: packing.RowShape
    state: update.TrainState
    constants: Constants
    updating: bool = False
    _skips_in_a_row: int = 0

    def learn(
        self, minibatches: Sequence[Sequence[packing.Example]], rates: Rates
    ) -> dict[str, float]:
        """One optimiser step for each mini-batch. Each is packed while the one before it runs."""
        counts: list[packing.Counts] = []

        def prepare(examples: Sequence[packing.Example]) -> Batch:
            batch, count = packing.pack(examples, self.rows)
            counts.append(count)
            return update.place_batch(batch, self.spec.decoder.mesh)

        batches: Iterable[Batch] = map(prepare, minibatches)
        if self.spec.loss.recompute_logprobs or self.spec.loss.sampler_weight_cap:
            before = (self.spec, self.state.trained, self.constants)
            batches = [jax.block_until_ready(update.rescore(*before, batch)) for batch in batches]
        results = []
        for batch in batches:
            self.updating = True
            self.state, result = update.update(
                self.spec, self.optimizer, self.state, self.constants, batch, rates
            )
            results.append(result)
            sharding.limit_queue(results)
        results = jax.device_get(results)
        for result in results:
            if result["skipped_updates"] and self.spec.loss.name not in objectives.BUILT_IN:
                raise RunError(
                    f"loss.name '{self.spec.loss.name}' gave a loss or gradient that is not finite."
                )
            self._skips_in_a_row = self._skips_in_a_row + 1 if result["skipped_updates"] else 0
            if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
                raise RunError(
                    f"The loss or its gradient was not finite {_MOST_SKIPS_IN_A_ROW} times in a"
                    " row. Check the game's rewards, or lower optimizer.learning_rate."
                )
        row, self.updating = _summarise(results, counts), False
        return row


def _summarise(results: Sequence[dict], counts: Sequence[packing.Counts]) -> dict[str, float]:
    totals = {
        f"tokens/{field.name}": sum(getattr(count, field.name) for count in counts)
        for field in dataclasses.fields(packing.Counts)
    }
    if not results:  # Every token of the step was forced.
        return dict.fromkeys(("loss", "grad_norm", *_GAPS), 0.0) | totals
    tokens = [result["tokens"] for result in results]
    means = {
        name: float(np.average([result[name] for result in results], weights=tokens))
        for name in _PER_TOKEN
        if name in results[0]
    }
    return {
        **means,
        # Later mini-batches meet weights that have moved on since the sampler had them.
        **{name: float(results[0][name]) for name in _GAPS},
        "grad_norm": float(np.mean([result["grad_norm"] for result in results])),
        "skipped_updates": sum(int(result["skipped_updates"]) for result in results),
        **totals,
    }
