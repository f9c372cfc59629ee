"""Cuts a step's turns into mini-batches, in a seeded order that keeps shared prefixes together."""

import itertools
import math
from collections.abc import Sequence

from mage_jax import seeds
from mage_jax.config.sections.devices import LearnerSettings
from mage_jax.credit.advantages import Credit
from mage_jax.learning.packing import Example, fill_rows, make_example
from mage_jax.rollout.records import MetaEpisode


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
        if (reflections or turn.kind == "play")
        and (example := make_example(turn.request.prompt, turn.response, advantage))
    ]


def minibatches(
    examples: list[Example], learner: LearnerSettings, row_tokens: int, seed: int
) -> list[list[Example]]:
    """`examples` in parts of the size that `learner` sets, one for each optimiser step."""
    if learner.minibatch_rows:
        return _by_rows(examples, learner.minibatch_rows, row_tokens, seed)
    return _by_turns(examples, learner.minibatch_turns or max(len(examples), 1))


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
