"""Gives the scores of the rock-paper-scissors benchmark, from each run's last evaluation.

python -m benchmarks.roshambo runs/roshambo
"""

import argparse
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mage_jax.scores.results import WHOLE_POOL
from mage_jax.workdir import logs
from mage_jax.workdir.layout import Workdir


def summary(totals: Sequence[Mapping[str, Any]]) -> str:
    """The benchmark's three figures against the bots of `totals`, each with its standard error."""
    mean = sum(total["score"] for total in totals) / len(totals)
    error = math.hypot(*(total["stderr"] for total in totals)) / len(totals)
    worst = min(totals, key=lambda total: total["score"])
    # The worst bot counts twice in the aggregate: once in the mean, and once by itself.
    variance = error**2 + (1 + 2 / len(totals)) * worst["stderr"] ** 2
    return (
        f"{len(totals)} bots: return {mean:.1f} ± {error:.1f},"
        f" exploitability {-worst['score']:.1f} ± {worst['stderr']:.1f} ({worst['opponent']}),"
        f" aggregate {mean + worst['score']:.1f} ± {math.sqrt(variance):.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdirs", type=Path, nargs="+")
    for workdir in parser.parse_args().workdirs:
        run = Workdir(workdir)
        if not (evaluations := logs.read_rows(run.evaluations)):
            parser.error(f"{workdir} has no evaluation; training ends with one")
        unseen = run.read_settings().eval.opponents
        totals = [total for total in evaluations[-1]["totals"] if total["opponent"] != WHOLE_POOL]
        print(f"{workdir.name}, {summary(totals)}")
        if unseen:
            held_out = [total for total in totals if total["opponent"] in unseen]
            print(f"{workdir.name}, never trained against, {summary(held_out)}")


if __name__ == "__main__":
    main()
