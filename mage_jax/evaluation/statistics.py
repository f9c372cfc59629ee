"""Weighted means whose standard errors respect shared deals."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple


class Sample(NamedTuple):
    """`task` names the deals that it shares with other samples; None if they were enumerated."""

    value: float
    weight: float
    task: int | None


def mean(samples: Sequence[Sample]) -> float | None:
    if not samples:
        return None
    return math.fsum(s.weight * s.value for s in samples) / math.fsum(s.weight for s in samples)


def standard_error(samples: Sequence[Sample]) -> float | None:
    """The cluster-robust estimate, with one cluster for each task. None for a single task."""
    drawn = [sample for sample in samples if sample.task is not None]
    centre = mean(drawn)
    if centre is None:
        return 0.0 if samples else None
    residuals: dict[int | None, float] = collections.defaultdict(float)
    for sample in drawn:
        residuals[sample.task] += sample.weight * (sample.value - centre)
    tasks = len(residuals)
    if tasks == 1:
        return None
    variance = math.fsum(residual**2 for residual in residuals.values()) * tasks / (tasks - 1)
    return math.sqrt(variance) / math.fsum(sample.weight for sample in samples)
