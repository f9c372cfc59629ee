"""Repeats training runs over seeds, one on each core, and sums their scores up."""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

from mage_jax.devices.machine import keep_freed_memory
from mage_jax.workdir import storage

Scores = list[float | None]  # Of one run.
# (name, seed, steps, the run's folder) → its scores
Scoring = Callable[[str, int, int, Path], Scores]


def parse(arguments: Sequence[str], description: str, seeds: int, steps: int) -> argparse.Namespace:
    """The flags `workdir`, `seeds` and `steps`, of which the last two have these defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workdir", type=Path, required=True, help="holds a folder for each run")
    parser.add_argument("--seeds", type=int, default=seeds, help=f"for each arm ({seeds})")
    parser.add_argument("--steps", type=int, default=steps, help=f"of each run ({steps})")
    flags = parser.parse_args(arguments)
    if flags.seeds < 2 or flags.steps < 1:
        parser.error("an interval needs 2 seeds, and a run 1 step")
    flags.workdir = flags.workdir.expanduser()
    return flags


def run_all(
    score: Scoring, names: Collection[str], flags: argparse.Namespace
) -> dict[str, np.ndarray]:
    """The scores [seeds, ...] of each name. A run that has been scored is not repeated."""
    spawn, seeds = multiprocessing.get_context("spawn"), range(flags.seeds)
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else {0}
    free = spawn.SimpleQueue()
    for core in cores:
        free.put(core)
    with concurrent.futures.ProcessPoolExecutor(len(cores), spawn, _take_a_core, (free,)) as pool:
        runs = {
            (name, seed): pool.submit(_score_once, score, name, seed, flags.steps, flags.workdir)
            for seed in seeds
            for name in names
        }
        try:
            return {name: np.array([runs[name, seed].result() for seed in seeds]) for name in names}
        finally:
            pool.shutdown(cancel_futures=True)


def interval(values: np.ndarray) -> tuple[float, float]:
    """The mean over seeds, and half of its 95% interval by Student's t."""
    return values.mean(), scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)


def _score_once(score: Scoring, name: str, seed: int, steps: int, workdir: Path) -> Scores:
    run = workdir / f"{steps}_steps" / f"{name}_{seed}"  # The schedules depend on the length.
    result = run / "scores.json"
    if not result.exists():
        scores = score(name, seed, steps, run)
        storage.write(storage.resolve(result), json.dumps(scores))
    return json.loads(result.read_text())


def _take_a_core(cores: Any) -> None:
    """A run's rounding depends on its number of threads, so each gets exactly one core."""
    keep_freed_memory()  # As the command does.
    if sys.platform == "linux":
        os.sched_setaffinity(0, {cores.get()})
