"""Cuts a step's turns into mini-batches, and feeds them through the pure update."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from mage_jax import seeds
from mage_jax.config.settings import LearnerSettings, OptimizerSettings
from mage_jax.credit import Credit
from mage_jax.errors import RunError
from mage_jax.learning import loss, update
from mage_jax.learning.batches import (
    Batch,
    Counts,
    Example,
    RowShape,
    fill_rows,
    make_example,
    pack,
)
from mage_jax.learning.gradient import Constants, LearnerSpec
from mage_jax.learning.update import Rates
from mage_jax.models import sharding
from mage_jax.rollout.records import MetaEpisode

_MOST_SKIPS_IN_A_ROW = 3
_PER_TOKEN = ("loss", "entropy", "kl", "approx_kl", "clip_fraction")
_GAPS = ("logprob_gap", "logprob_gap_mean")


def make_examples(
    played: Sequence[MetaEpisode], credits: Sequence[Credit], reflections: bool, seed: int
) -> list[Example]:
    """Every turn that has something to learn from, once. Groups are shuffled but not mixed.

    Args:
      reflections: Whether those are trained on, as well as the actions.
    """
    pairs = list(zip(played, credits, strict=True))
    pairs.sort(key=lambda pair: seeds.derive(seed, pair[0].matchup.group))
    return [
        example
        for meta, credit in pairs
        for turn, advantage in zip(meta.turns, credit.advantages.tolist(), strict=True)
        if turn.by_agent
        and (reflections or turn.kind == "play")
        and (example := make_example(turn.prompt, turn.response, advantage))
    ]


def minibatches(
    examples: list[Example], learner: LearnerSettings, rows: RowShape, seed: int
) -> list[list[Example]]:
    """`examples` in parts of the size that `learner` sets, one for each optimiser step."""
    if learner.minibatch_rows:
        return _by_rows(examples, learner.minibatch_rows, _holding(rows, examples).tokens, seed)
    return _by_turns(examples, learner.minibatch_turns or max(len(examples), 1))


@dataclasses.dataclass
class Learner:
    """Holds the training state, and takes optimiser steps on it.

    Attributes:
      updating: Whether `learn` has begun to change the state, and not finished.
    """

    spec: LearnerSpec
    optimizer: OptimizerSettings
    rows: RowShape
    state: update.TrainState
    constants: Constants
    updating: bool = False
    _skips_in_a_row: int = 0

    def learn(self, minibatches: Sequence[Sequence[Example]], rates: Rates) -> dict[str, float]:
        """One optimiser step for each mini-batch. Each is packed while the one before it runs."""
        counts: list[Counts] = []
        rows = _holding(self.rows, itertools.chain.from_iterable(minibatches))

        def prepare(examples: Sequence[Example]) -> Batch:
            batch, count = pack(examples, rows)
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
            if result["skipped_updates"] and self.spec.loss.name not in loss.BUILT_IN:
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


def _holding(rows: RowShape, examples: Iterable[Example]) -> RowShape:
    return rows.holding(max((len(example.context) for example in examples), default=1))


def _by_turns(examples: list[Example], most: int) -> list[list[Example]]:
    """Near-equal parts, so that no optimiser step rests on a few leftover turns."""
    count = math.ceil(len(examples) / most)
    cuts = [len(examples) * part // count for part in range(1, count + 1)]
    return [examples[start:stop] for start, stop in itertools.pairwise([0, *cuts])]


def _by_rows(examples: list[Example], rows: int, tokens: int, seed: int) -> list[list[Example]]:
    """Neighbouring subtrees of the whole step's forest, which together cost no more than it."""
    filled = fill_rows(examples, tokens)
    starts = sorted(range(0, len(filled), rows), key=lambda start: seeds.derive(seed, start))
    return [[each for row in filled[at : at + rows] for each in row.examples] for at in starts]


def _summarise(results: Sequence[dict], counts: Sequence[Counts]) -> dict[str, float]:
    totals = {
        f"tokens/{field.name}": sum(getattr(count, field.name) for count in counts)
        for field in dataclasses.fields(Counts)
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
        **{name: float(results[0][name]) for name in _GAPS if results[0]["fresh_tokens"]},
        "grad_norm": float(np.mean([result["grad_norm"] for result in results])),
        "skipped_updates": sum(int(result["skipped_updates"]) for result in results),
        **totals,
    }
