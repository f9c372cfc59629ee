"""Runs every workload on every side in turn, and reports how many times faster mage_jax is."""

import argparse
import collections
import contextlib
import dataclasses
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks import random_model, workloads
from benchmarks.work import Job, Replay, Result, Sample, Side, Step, ToolStep
from mage_jax.devices import machine
from mage_jax.models import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL, TRL = "ibm-granite/granite-4.0-350m", "TRL"
OURS, TRANSFORMERS, TUNIX, BY_HAND = "mage_jax", "transformers", "Tunix", "transformers, by hand"
# What gives any other process the setting of `machine.keep_freed_memory` from its start.
KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "1000000000000",
}
WORKS: dict[str, Callable[[], Sample | Replay | Step]] = {
    "A": workloads.shared_prompts,
    "B": workloads.unrelated_prompts,
    "C full": lambda: workloads.unrelated_update(lora_rank=0),
    "C LoRA": lambda: workloads.unrelated_update(lora_rank=8),
    "D": workloads.kuhn_step,
    "E": workloads.tictactoe_step,
    "F": workloads.support_step,
}
_AGREEMENT = {"float32": 1e-3, "bfloat16": 5e-2}
_MOST_SECONDS = 130  # A run that takes longer is not repeated.
_MOST_PEER_TOKENS = 100_000  # Beyond this, a peer on a CPU would need hours.

Results = dict[str, list[Result]]  # By side.


@dataclasses.dataclass(frozen=True)
class Bench:
    sides: Mapping[str, Side]
    folder: Path
    platform: str

    @property
    def dtype(self) -> str:
        return "float32" if self.platform == "cpu" else "bfloat16"

    def run(self, side: str, method: str, work: Sample | Replay | Step | None) -> Result:
        if self.platform != "cpu":  # An accelerator, or its memory, serves one process at a time.
            for name in self.sides.keys() - {side}:
                self.sides[name].close()
        result = self.sides[side].run(Job(method, work, self.folder, self.dtype))
        print(f"  {side}, {method}: {result.seconds:.2f} s {result.figures}", file=sys.stderr)
        return result

    def alternate(self, work: Sample | Replay | Step, repeats: int) -> Results:
        """Ours, each peer, ours again, and so on."""
        results: Results = collections.defaultdict(list)
        method = {Sample: "sample", Replay: "learn", Step: "step", ToolStep: "step"}[type(work)]
        for _ in range(repeats):
            ours = self.run(OURS, method, work)
            results[OURS].append(ours)
            for name, arguments in self._peers(work, ours).items():
                if all(each.seconds < _MOST_SECONDS for each in results[name]):
                    results[name].append(self.run(*arguments))
                    if name != TRL:  # It draws replies of its own.
                        check_agreement(name, ours, results[name][-1], _AGREEMENT[self.dtype])
            if ours.seconds >= _MOST_SECONDS:
                break
        return results

    def _peers(self, work: Sample | Replay | Step, ours: Result) -> dict[str, tuple]:
        peers: dict[str, tuple] = {}
        if isinstance(work, ToolStep):
            peers[TRL] = (TRL, "step", work)
        elif ours.replay:
            long = ours.figures.get("separate_tokens", 0) > _MOST_PEER_TOKENS
            replay = dataclasses.replace(ours.replay, extrapolate=long and self.platform == "cpu")
            peers[TRANSFORMERS] = (TRANSFORMERS, "replay", replay)
        elif isinstance(work, Sample):
            peers |= {name: (name, "sample", work) for name in (TRANSFORMERS, TUNIX)}
            if work.copies > 1:
                peers[BY_HAND] = (TRANSFORMERS, "sample_prefilled_once", work)
        return {name: job for name, job in peers.items() if job[0] in self.sides}


def check_agreement(peer: str, ours: Result, theirs: Result, tolerance: float) -> None:
    """A ratio means nothing unless both sides did the same work."""
    for name in ours.figures.keys() & {"sampled", "loss", "grad_norm"}:
        allowed = 0 if name == "sampled" else tolerance
        if not math.isclose(ours.figures[name], theirs.figures[name], rel_tol=allowed):
            raise SystemExit(
                f"{name} is {ours.figures[name]} for {OURS}, but {theirs.figures[name]} for {peer}."
            )


def summarise(results: Results) -> dict[str, Any]:
    """`ratio` is against the fastest peer as it comes, so without prefilling by hand."""
    sides: dict[str, Any] = {
        name: {
            "median_seconds": statistics.median(each.seconds for each in runs),
            "seconds": [each.seconds for each in runs],
            "compile_seconds": runs[0].compile_seconds,
            **{key: statistics.median(r.figures[key] for r in runs) for key in runs[0].figures},
        }
        for name, runs in results.items()
    }
    peers = [sides[name]["median_seconds"] for name in (TRANSFORMERS, TUNIX, TRL) if name in sides]
    ours = sides[OURS]["median_seconds"]
    ratio = min(peers) / ours if peers else None
    by_hand = sides[BY_HAND]["median_seconds"] / ours if BY_HAND in sides else None
    return {"ratio": ratio, "ratio_prefilled_once": by_hand, "sides": sides}


def describe(name: str, work: Mapping[str, Any]) -> str:
    lines = [f"{name}: " + (f"{work['ratio']:.2f}×" if work["ratio"] else "no peer runs here")]
    if by_hand := work["ratio_prefilled_once"]:
        lines[0] += f", or {by_hand:.2f}× if the peer prefills each prompt once"
    for side, figures in work["sides"].items():
        runs = figures["seconds"]
        lines.append(
            f"  {side:<22}{figures['median_seconds']:>9.1f} s ({min(runs):.1f} to {max(runs):.1f}"
            f" in {len(runs)}), compiling {figures['compile_seconds']:.0f} s"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh", description=__doc__)
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument("--works", default="ABCDEF", help="the workloads to run (ABCDEF)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side (3)")
    parser.add_argument(
        "--random-weights", action="store_true", help="make up the model, and download nothing"
    )
    parser.add_argument("--pytorch", metavar="PYTHON", help="an interpreter with that peer")
    parser.add_argument("--tunix", metavar="PYTHON", help="an interpreter with that peer")
    flags = parser.parse_args()
    if not flags.works or set(flags.works) - set("ABCDEF") or flags.repeats < 1:
        parser.error("--works takes letters from A to F, and --repeats at least 1")
    if flags.json and not flags.json.parent.is_dir():
        parser.error(f"there is no folder {flags.json.parent}")

    modules = {
        OURS: (sys.executable, "ours"),
        TRANSFORMERS: (flags.pytorch, "pytorch"),
        TRL: (flags.pytorch, "trl_trainer"),
        TUNIX: (flags.tunix, "tunix_sampler"),
    }
    platform = "tpu" if machine.has_tpu() else "gpu" if machine.has_gpu() else "cpu"
    # On a CPU the command has the allocator keep freed memory, so every side gets that setting.
    shared = KEEP_FREED_MEMORY if platform == "cpu" else {}
    sides = {name: Side(*how, shared) for name, how in modules.items() if how[0]}
    with contextlib.ExitStack() as stack:
        if flags.random_weights:
            random_model.write(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        else:
            folder = hub.fetch(MODEL, hub.TEXT_FILES + hub.WEIGHT_FILES)
        bench = Bench(sides, folder, platform)
        for side in sides.values():
            stack.callback(side.close)
        rate = bench.run(OURS, "multiply", None).figures["gflops"]
        print(f"A large matrix product runs at {rate:.0f} GFLOP/s.", flush=True)
        report: dict[str, Any] = {"ratios": {}, "ratios_prefilled_once": {}, "works": {}}
        report["matrix_product_gflops"] = rate
        for name in (name for name in WORKS if name[0] in flags.works):
            if name == "F":  # It needs a model that calls tools, which none that is made up does.
                if flags.random_weights:
                    continue
                folder = hub.fetch(TOOL_MODEL, hub.TEXT_FILES + hub.WEIGHT_FILES)
                bench = dataclasses.replace(bench, folder=folder)
            work = report["works"][name] = summarise(bench.alternate(WORKS[name](), flags.repeats))
            if ratio := work["ratio"]:  # C has the lower of its two.
                report["ratios"][name[0]] = min(ratio, report["ratios"].get(name[0], ratio))
            if by_hand := work["ratio_prefilled_once"]:
                report["ratios_prefilled_once"][name[0]] = by_hand
            print(describe(name, work), flush=True)
            if flags.json:
                flags.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
