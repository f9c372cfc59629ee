"""Reads work directories, and gathers the runs that differ only in their seed into variants."""

import collections
import dataclasses
import json
import logging
import math
import os
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from mage_jax.config import validation
from mage_jax.workdir import logs, storage
from mage_jax.workdir.layout import Workdir

JsonObject = dict[str, Any]
# These decide what is recorded, and nothing about what is learned or how it is scored.
_BOOKKEEPING = ("checkpoint.", "transcripts.", "wandb.", "eval.every", "profile_step")
_LONGEST_LABEL = 48
_SEED_IN_NAME = re.compile(r",?seed=\d+$")  # As `sweep` names its folders.


@dataclasses.dataclass(frozen=True)
class RecordedRun:
    """What a work directory has recorded so far. `fields` is its config, under dotted names."""

    name: str
    workdir: Workdir
    fields: dict[str, Any]
    metrics: dict[int, JsonObject]
    evaluations: dict[int, JsonObject]
    league: JsonObject | None


@dataclasses.dataclass(frozen=True)
class Variant:
    """The runs of one config, one for each seed."""

    label: str
    runs: Sequence[RecordedRun]

    def latest_evaluations(self) -> list[JsonObject]:
        """One for each evaluated run: of the last step that all share, or else each one's last."""
        evaluated = [run.evaluations for run in self.runs if run.evaluations]
        shared = set.intersection(*map(set, evaluated)) if evaluated else set()
        return [each[max(shared or each)] for each in evaluated]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean with its standard error, which is None where it is unknown and 0 where exact."""

    mean: float
    error: float | None


def estimate(values: Iterable[float | None], own_error: float | None = None) -> Estimate | None:
    """The mean over seeds, with the error s / √n. A single seed keeps its `own_error`."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return Estimate(known[0], own_error) if known else None
    mean = statistics.fmean(known)
    variance = math.fsum((value - mean) ** 2 for value in known) / (len(known) - 1)
    return Estimate(mean, math.sqrt(variance / len(known)))


def by_episode(
    evaluations: Sequence[JsonObject], opponent: str, column: str, error: str = ""
) -> dict[int, Estimate]:
    """One `column` of the evaluations' rows, averaged over seeds."""
    rows = collections.defaultdict(list)
    for evaluation in evaluations:
        for row in evaluation["rows"]:
            if row["opponent"] == opponent and row.get(column) is not None:
                rows[row["episode"]].append(row)
    return {
        episode: found
        for episode, each in sorted(rows.items())
        if (found := estimate((row[column] for row in each), each[0].get(error)))
    }


def read_runs(locations: Sequence[str | os.PathLike]) -> list[RecordedRun]:
    """Each run is named by as many of the last parts of its path as tell all of them apart."""
    workdirs = list({str(each.root): each for each in map(Workdir, locations)}.values())
    paths, depth = [str(each.root).split("/") for each in workdirs], 1
    while len({tuple(path[-depth:]) for path in paths}) < len(paths):
        depth += 1
    return [
        RecordedRun(
            "/".join(path[-depth:]),
            workdir,
            validation.flatten(dataclasses.asdict(workdir.read_settings())),
            {row["step"]: row for row in logs.read_rows(workdir.metrics)},
            {row["step"]: row for row in logs.read_rows(workdir.evaluations)},
            _read_league(workdir),
        )
        for path, workdir in zip(paths, workdirs, strict=True)
    ]


def _read_league(workdir: Workdir) -> JsonObject | None:
    path = workdir.league
    try:
        return json.loads(storage.read(path) or "null")
    except ValueError:
        logging.getLogger(__name__).warning("Skipping %s, which is damaged.", path)
        return None


def differing_fields(runs: Sequence[RecordedRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.fields)
    first = runs[0].fields
    return [name for name in names if any(r.fields.get(name) != first.get(name) for r in runs)]


def group_seeds(runs: Sequence[RecordedRun]) -> list[Variant]:
    """A run that repeats a seed starts another variant: averaging it in would shrink the error."""
    if not runs:
        return []
    names = [n for n in differing_fields(runs) if n != "seed" and not n.startswith(_BOOKKEEPING)]
    groups: dict[tuple[str, int], list[RecordedRun]] = collections.defaultdict(list)
    repeats: collections.Counter[tuple[str, int]] = collections.Counter()
    for run in runs:
        choices = ", ".join(f"{n.rpartition('.')[2]}={spell(run.fields.get(n))}" for n in names)
        groups[choices, repeats[choices, run.fields["seed"]]].append(run)
        repeats[choices, run.fields["seed"]] += 1
    swept = [{_SEED_IN_NAME.sub("", run.name) for run in each} for each in groups.values()]
    if all(len(each) == 1 and "=" in min(each) for each in swept) and _are_distinct(swept):
        return [Variant(min(a), b) for a, b in zip(swept, groups.values(), strict=True)]
    readable = max(repeats.values()) == 1 and all(0 < len(c) <= _LONGEST_LABEL for c, _ in groups)
    return [
        Variant(choices if readable else _joint_name(each), each)
        for (choices, _), each in groups.items()
    ]


def _are_distinct(sets: Sequence[set[str]]) -> bool:
    return len(set().union(*sets)) == len(sets)


def _joint_name(runs: Sequence[RecordedRun]) -> str:
    return runs[0].name if len(runs) == 1 else f"{runs[0].name} … {runs[-1].name}"


def spell(value: Any) -> str:
    """A config value for a reader."""
    if isinstance(value, tuple):
        return f"({', '.join(map(spell, value))})"
    return "–" if value is None else str(value)
