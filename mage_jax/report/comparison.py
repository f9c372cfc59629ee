"""Sums runs up with one row a variant: intervals over seeds, and differences from a baseline."""

import dataclasses
import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence

import scipy.stats

from mage_jax.errors import UserError, unknown
from mage_jax.report.runs import JsonObject, Variant, group_seeds, read_runs
from mage_jax.scores.results import WHOLE_POOL
from mage_jax.workdir.layout import Workdir

MEAN, GAIN, TOKENS = "mean", "gain from memory", "tokens a turn"
_CONFIDENCE = 0.95
_MOST_EPISODES = 3
Measures = Mapping[str, float]  # Of one run, by column.


@dataclasses.dataclass(frozen=True)
class Interval:
    """A mean, and half of its 95% interval by Student's t. One value has no `margin`."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval":
        if len(values) < 2:
            return cls(values[0], None)
        error = statistics.stdev(values) / math.sqrt(len(values))
        return cls(statistics.fmean(values), _quantile(len(values) - 1) * error)


@dataclasses.dataclass(frozen=True)
class Row:
    """One variant. The baseline itself has no `difference`."""

    variant: str
    seeds: tuple[int, ...]
    steps: tuple[int, ...]
    columns: Mapping[str, Interval]
    difference: Interval | None

    @property
    def verdict(self) -> str:
        if not self.difference:
            return ""
        if self.difference.margin is None:
            return "too few seeds"
        if abs(self.difference.mean) <= self.difference.margin:
            return "cannot be told apart"
        return "better" if self.difference.mean > 0 else "worse"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`rows` differ from the variant `baseline` in the column `measure`.

    Attributes:
      left_out: The runs that have no evaluation yet.
    """

    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    baseline: str
    measure: str
    left_out: tuple[str, ...]

    def to_json(self) -> JsonObject:
        rows = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in self.rows]
        return dataclasses.asdict(self) | {"rows": rows}


def compare(
    folders: Sequence[str | os.PathLike],
    baseline: str | None = None,
    measure: str | None = None,
    opponent: str = WHOLE_POOL,
    game: str = "",
) -> Comparison:
    """Compares the latest evaluations of the runs that are, or lie in, `folders`.

    Args:
      baseline: The label of a variant, or a part that no other has. By default the first.
      measure: The number of an episode, or `mean`. By default the last episode that all have.
      opponent, game: Whose scores to take, in which game of a mixture.
    """
    runs = read_runs([run for folder in folders for run in _runs_in(folder)])
    variants = group_seeds([run for run in runs if run.evaluations])
    if not variants:
        raise UserError("None of these runs has been evaluated yet.")
    measured = {each.label: _measure_seeds(each, opponent, game) for each in variants}
    everyone = [measures for by_seed in measured.values() for measures in by_seed.values()]
    episodes = [name for name in everyone[0] if all(name in each for each in everyone)]
    episodes = [name for name in episodes if name not in (MEAN, GAIN, TOKENS)]
    column = episodes[-1] if measure is None else MEAN if measure == MEAN else f"episode {measure}"
    if column not in (*episodes, MEAN):
        raise UserError(f"--measure is {MEAN}, or an episode from 1 to {len(episodes)}.")
    shown = dict.fromkeys([*episodes[: _MOST_EPISODES - 1], episodes[-1], column, MEAN])
    columns = (*shown, *(name for name in (GAIN, TOKENS) if any(name in m for m in everyone)))
    baseline = _find(baseline, list(measured))

    def row(variant: Variant) -> Row:
        own = measured[variant.label]
        values = {name: [each[name] for each in own.values() if name in each] for name in columns}
        by_seed = (
            {seed: each[column] for seed, each in measured[label].items()}
            for label in (variant.label, baseline)
        )
        return Row(
            variant=variant.label,
            seeds=tuple(sorted(own)),
            steps=tuple(sorted({each["step"] for each in variant.latest_evaluations()})),
            columns={name: Interval.of(each) for name, each in values.items() if each},
            difference=None if variant.label == baseline else difference(*by_seed),
        )

    left_out = tuple(run.name for run in runs if not run.evaluations)
    return Comparison(columns, tuple(map(row, variants)), baseline, column, left_out)


def difference(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Interval:
    """Of two variants' values by seed: paired if they have the same seeds, and else by Welch."""
    if ours.keys() == theirs.keys():
        return Interval.of([ours[seed] - theirs[seed] for seed in ours])
    samples = list(ours.values()), list(theirs.values())
    mean = statistics.fmean(samples[0]) - statistics.fmean(samples[1])
    if min(map(len, samples)) < 2:
        return Interval(mean, None)
    variances = [statistics.variance(each) / len(each) for each in samples]
    if not any(variances):
        return Interval(mean, 0.0)
    parts = (v**2 / (len(each) - 1) for v, each in zip(variances, samples, strict=True))
    return Interval(mean, _quantile(sum(variances) ** 2 / sum(parts)) * math.sqrt(sum(variances)))


def _quantile(degrees_of_freedom: float) -> float:
    return float(scipy.stats.t.ppf((1 + _CONFIDENCE) / 2, degrees_of_freedom))


def _runs_in(folder: str | os.PathLike) -> Iterator[os.PathLike]:
    workdir = Workdir(folder)
    inside = [] if workdir.config.exists() else sorted(workdir.root.glob("*/config.json"))
    yield from [each.parent for each in inside] or [workdir.root]


def _measure_seeds(variant: Variant, opponent: str, game: str) -> dict[int, Measures]:
    seeds = (run.fields["seed"] for run in variant.runs)
    measured = {}
    for seed, evaluation in zip(seeds, variant.latest_evaluations(), strict=True):
        if game and game not in evaluation.get("games", {}):
            raise UserError(f"'{variant.label}' has no game '{game}' in its mixture.")
        rows = (evaluation["games"][game] if game else evaluation)["rows"]
        if opponent not in (met := {row["opponent"] for row in rows}):
            raise unknown(f"opponent of '{variant.label}'", opponent, met)
        played = [row for row in rows if row["opponent"] == opponent and row["score"] is not None]
        measured[seed] = _measures(played)
    return measured


def _measures(rows: Sequence[JsonObject]) -> Measures:
    measures = {f"episode {row['episode']}": row["score"] for row in rows}
    weights = [row["n"] for row in rows]
    measures[MEAN] = statistics.fmean([row["score"] for row in rows], weights)
    if rows[-1].get("gain") is not None:
        measures[GAIN] = rows[-1]["gain"]
    if tokens := [row["turn_tokens"] for row in rows if row.get("turn_tokens")]:
        measures[TOKENS] = statistics.fmean(tokens)
    return measures


def _find(wanted: str | None, labels: Sequence[str]) -> str:
    if wanted is None or wanted in labels:
        return wanted or labels[0]
    if len(matches := [label for label in labels if wanted in label]) != 1:
        raise UserError(f"--baseline must pick one of these variants: {'; '.join(labels)}.")
    return matches[0]
