"""What a step's row of `metrics.jsonl` says about its games and its speed."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from mage_jax.credit.advantages import Credit
from mage_jax.learning.gradient import LearnerSpec
from mage_jax.rollout.endpoints import ApiUsage
from mage_jax.rollout.records import MetaEpisode, reported_episodes
from mage_jax.sampling.scheduler import Usage

# The makers' dense bfloat16 TFLOP/s, by part of the device's name. The first match counts.
PEAK_TERAFLOPS = {
    "v4": 275, "v5 lite": 197, "v5e": 197, "v5": 459, "v6": 918,
    "H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312,
    "A10G": 70, "A10": 125, "L40S": 362, "L40": 181, "L4": 121, "RTX 4090": 165, "RTX 3090": 71,
}  # fmt: skip


class Stopwatch:
    """Seconds by phase."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with jax.profiler.TraceAnnotation(phase):
            yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - started

    def read(self) -> dict[str, float]:
        return {**self._seconds, "time/step": time.perf_counter() - self._started}


def score_metrics(played: Sequence[MetaEpisode]) -> dict[str, float]:
    """Scores are never averaged across games: those of `game.mixture` go under `game/LABEL/`."""
    series = collections.defaultdict(list)
    for meta in played:
        game = meta.matchup.game and f"game/{meta.matchup.game}/"
        scores = [outcome.score for outcome in meta.outcomes]
        series[f"{game}total_score"].append(sum(scores))
        for name in dict.fromkeys(each.name for each in meta.matchup.opponents):
            series[f"{game}opponent/{name}"] += scores
        for number in reported_episodes(len(meta.matchup.starts)):
            if number <= len(scores):
                series[f"{game}score/episode_{number}"].append(scores[number - 1])
                series[f"{game}success/episode_{number}"].append(meta.outcomes[number - 1].success)
    return {name: sum(values) / len(values) for name, values in sorted(series.items())}


def play_metrics(played: Sequence[MetaEpisode], credits: Sequence[Credit]) -> dict[str, float]:
    turns = [turn for meta in played for turn in meta.turns]
    count = max(len(turns), 1)
    drawn = [each for turn in turns for each in turn.response.drawn]
    tokens = sum(len(each.tokens) for each in drawn)
    return {
        **score_metrics(played),
        "turns": len(turns),
        "zero_advantage_share": sum(int((c.advantages == 0).sum()) for c in credits) / count,
        "invalid_share": sum(turn.invalid for turn in turns) / count,
        "cut_off_share": sum(turn.cut_off for turn in turns) / count,
        "memory_dropped_share": sum(turn.dropped > 0 for turn in turns) / count,
        "staleness": sum(len(each.tokens) * each.staleness for each in drawn) / max(tokens, 1),
        "tokens/prompt": sum(len(turn.request.prompt) for turn in turns),
        "tokens/response": sum(len(turn.response.tokens) for turn in turns),
    }


def api_metrics(usage: ApiUsage) -> dict[str, float]:
    """What the step used of models behind an API, if anything."""
    return {f"api/{name}": count for name, count in vars(usage).items() if usage.calls}


def sampler_metrics(usages: Sequence[Usage]) -> dict[str, float]:
    """What the samplers computed and how full they were. `usages` has one for each host."""
    metrics: dict[str, float] = {"tokens/prefilled": sum(usage.prefilled for usage in usages)}
    metrics["decode_steps"] = max(usage.decode_steps for usage in usages)
    if offered := sum(usage.offered_slots for usage in usages):
        metrics["decode_slot_share"] = sum(usage.used_slots for usage in usages) / offered
    return metrics


def update_flops(row: Mapping[str, float], spec: LearnerSpec) -> float:
    """The model FLOPs of a step's update, for each device.

    They count 6 a weight and token (4 under LoRA, 2 more with a KL reference), and nothing for
    attention scores, padding or rematerialisation.
    """
    decoder, shape = spec.decoder, spec.decoder.architecture
    passes = (4 if decoder.lora_rank else 6) + (2 if spec.loss.kl_weight else 0)
    uses = shape.layer_parameters * row["tokens/packed"]
    uses += shape.vocabulary * shape.width * row["tokens/open"]
    return passes * uses / decoder.mesh.size


def speed_metrics(row: Mapping[str, float], spec: LearnerSpec) -> dict[str, float]:
    teraflops = update_flops(row, spec) / row["time/update"] / 1e12
    kind = spec.decoder.mesh.devices.flat[0].device_kind
    peak = next((peak for name, peak in PEAK_TERAFLOPS.items() if name in kind), np.nan)
    tokens = row["tokens/prompt"] + row["tokens/response"]
    return {
        "speed/tokens_per_second": tokens / row["time/step"],
        "speed/sampled_tokens_per_second": row["tokens/response"] / row["time/rollout"],
        "speed/update_teraflops": teraflops,
        "speed/mfu": teraflops / peak,
    }
