"""Adds up a chip's memory: all that stays resident, and the temporaries of the largest program."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from rich import box
from rich.console import Group
from rich.table import Table

from mage_jax.config.settings import Settings
from mage_jax.devices import costs
from mage_jax.devices.costs import Estimate, device_bytes
from mage_jax.devices.placement import Placement
from mage_jax.devices.startup import caching_programs
from mage_jax.errors import UserError
from mage_jax.learning import update
from mage_jax.models.architecture import Architecture
from mage_jax.models.attention import KERNEL_MULTIPLE
from mage_jax.population.pool import other_player, outsiders, parse_pool
from mage_jax.rollout.contestants import FROZEN, SNAPSHOTS

_LEAST_ROW_TOKENS = 1280  # A device that cannot take these should say so, and not drop memory.
_REMEDIES = {
    "training state": "use more chips, or LoRA (model.lora_rank)",
    "starting model": "use more chips, or without LoRA set loss.kl_weight=0",
    "sampler's weights": "set sampler.replicas=1, or use hosts with more chips or a smaller model",
    "opponents' weights": "lower population.active_snapshots",
    "KV cache": "lower sampler.rows or sampler.cache_tokens",
    "update": "turn on learner.remat, lower learner.rows_per_device, learner.row_tokens or"
    " learner.logit_chunk, or raise mesh.tensor",
    "prefill": "lower sampler.prefill_tokens",
    "decode": "lower sampler.rows",
    "weight copy": "set mesh.tensor to the chips of a host",
}
_COMPILER_TIMES = (
    "[dim]The compiler's times leave out the attention kernels, and count the body of each loop"
    " (over layers, micro-batches or tokens) once."
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The memory that a config needs on one chip, in bytes.

    Attributes:
      resident_bytes: By part.
      temporary_bytes: By program; they run one at a time.
      estimated_seconds: By program, the compiler's estimate, which counts each loop's body once.
      decode_rows: How many responses of full length can decode at once, over all hosts.
      estimate: The roofline, where the devices are known ones.
    """

    limit_bytes: int
    resident_bytes: Mapping[str, int]
    temporary_bytes: Mapping[str, int]
    estimated_seconds: Mapping[str, float]
    decode_rows: int
    estimate: Estimate | None = None

    @property
    def peak_bytes(self) -> int:
        return sum(self.resident_bytes.values()) + max(self.temporary_bytes.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.limit_bytes

    def advice(self) -> list[str]:
        """What to change, for the three largest parts."""
        program = max(self.temporary_bytes, key=self.temporary_bytes.__getitem__)
        parts = {**self.resident_bytes, program: self.temporary_bytes[program]}
        largest = [] if self.fits else sorted(parts, key=parts.__getitem__, reverse=True)[:3]
        return [f"{part} ({_gigabytes(parts[part])}): {_REMEDIES[part]}" for part in largest]

    def to_json(self) -> dict[str, Any]:
        verdict = {"fits": self.fits, "peak_bytes": self.peak_bytes, "advice": self.advice()}
        return verdict | dataclasses.asdict(self)

    def __rich__(self) -> Group:
        table = Table("Memory a chip", box=box.SIMPLE_HEAD)
        table.add_column(justify="right")
        timed = any(self.estimated_seconds.values())  # The GPU compiler gives no times.
        table.add_column("Compiler's time estimate" if timed else "", justify="right")
        for part, size in self.resident_bytes.items():
            table.add_row(part, _gigabytes(size))
        table.add_section()
        for name, size in self.temporary_bytes.items():
            seconds = self.estimated_seconds.get(name)
            estimate = f"{1000 * seconds:.1f} ms" if seconds else ""
            table.add_row(f"temporaries of {name}", _gigabytes(size), estimate)
        table.add_section()
        table.add_row("peak", _gigabytes(self.peak_bytes), style="bold")
        table.add_row("limit", _gigabytes(self.limit_bytes))
        return Group(
            table,
            *([_COMPILER_TIMES] if timed else []),
            *([_describe(self.estimate)] if self.estimate else []),
            f"{self.decode_rows} responses of full length decode at once.",
            "[bold green]It fits." if self.fits else "[bold red]It does not fit.",
            *(f"  {line}" for line in self.advice()),
        )


def make_plan(settings: Settings, placement: Placement, limit_bytes: int) -> Plan:
    """Compiles every program of `placement`, and adds up its memory."""
    sampler, shapes = placement.sampler, placement.sampler.shapes
    policy = costs.policy_layout(sampler.decoder)
    pool = parse_pool(settings.population.opponents)
    population = settings.population
    snapshots = min(population.active_snapshots, population.capacity) if SNAPSHOTS in pool else 0
    snapshots += FROZEN in other_player(settings)
    decoding = costs.decoding_layout(sampler)
    # Where decoding takes its layers one by one, they are a second copy.
    held = {
        name: device_bytes(tree) + ("layers" not in decoding[name]) * device_bytes(tree["layers"])
        for name, tree in policy.items()
    }
    resident = {
        "training state": device_bytes(update.state_layout(placement.learner, settings.optimizer)),
        "starting model": device_bytes(costs.constants_layout(placement).starting),
        "sampler's weights": sum(held.values()),
        "opponents' weights": snapshots * held[placement.learner.collection]
        + len(outsiders(settings)) * held["params"],
        "KV cache": device_bytes(sampler.cache_layout),
    }
    temporaries, seconds = {}, {}
    for name, lowered in costs.lower_all(settings, placement).items():
        with caching_programs() if name == "update" else contextlib.nullcontext():
            temporaries[name], seconds[name] = _compile(lowered)
    return Plan(limit_bytes, resident, temporaries, seconds, shapes.full_rows * placement.samplers)


def device_limit() -> int | None:
    """The bytes that JAX may use on each of this host's devices. A CPU states no limit."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def most_cache_tokens(settings: Settings, shape: Architecture) -> int:
    """The KV cache that takes a quarter of this host's memory. In less, requests only wait."""
    token_bytes = _number_bytes(settings) * shape.layers * 2 * shape.kv_heads * shape.head_size
    return (device_limit() or _share_of_host()) * len(jax.local_devices()) // 4 // token_bytes


def most_row_tokens(settings: Settings, shape: Architecture) -> int:
    """The longest rows whose activations, by a rough count, take a quarter of a device's memory."""
    kept = 1 if settings.learner.remat else shape.layers
    numbers = shape.layers * shape.width + kept * (8 * shape.width + 4 * shape.mlp_width)
    linear = _number_bytes(settings) * numbers
    # A CPU keeps each layer's scores. An accelerator has only the mask, and blocks of scores.
    quadratic = 4 if device_limit() else 4 * kept * shape.heads
    budget = (device_limit() or _share_of_host()) / 4 / settings.learner.rows_per_device
    tokens = (math.sqrt(linear**2 + 4 * quadratic * budget) - linear) / (2 * quadratic)
    return max(int(tokens) // KERNEL_MULTIPLE * KERNEL_MULTIPLE, _LEAST_ROW_TOKENS)


def most_replicas() -> int:
    """How many ways a host's cache may be divided, unless the config says."""
    return len(jax.local_devices()) if device_limit() else 1


def _number_bytes(settings: Settings) -> int:
    return 2 if device_limit() and settings.model.dtype != "float32" else 4


def check_fit(settings: Settings, placement: Placement) -> None:
    """Plans on the real devices, so that a run that cannot fit fails now and not hours in."""
    limit = device_limit()
    plan = make_plan(settings, placement, limit) if limit else _least_on_cpus(settings, placement)
    if not plan.fits:
        raise UserError(
            f"This run needs at least {_gigabytes(plan.peak_bytes)} on each device, which has"
            f" {_gigabytes(plan.limit_bytes)}. The largest parts:\n  " + "\n  ".join(plan.advice())
        )


def _least_on_cpus(settings: Settings, placement: Placement) -> Plan:
    """A lower bound that compiles nothing: the state, the cache and one layer's attention."""
    rows, decoder = placement.rows, placement.learner.decoder
    resident = {
        "training state": device_bytes(update.state_layout(placement.learner, settings.optimizer)),
        "KV cache": device_bytes(placement.sampler.cache_layout),
    }
    scores = rows.rows * decoder.architecture.heads * rows.tokens**2 // 2
    temporaries = {"update": 4 * scores // decoder.mesh.size}
    return Plan(_share_of_host(), resident, temporaries, {}, placement.sampler.shapes.full_rows)


def _share_of_host() -> int:
    """The machine's memory, divided among its CPU devices."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(jax.local_devices())


def _compile(lowered: jax.stages.Lowered) -> tuple[int, float]:
    """The bytes that a program needs beside its arguments and results, and estimated seconds."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # The TPU compiler refuses a program that is too large by itself, but says how large.
        used = re.search(r"Total hbm usage.*?program\s+([\d.]+)G", str(error), re.DOTALL)
        if not (used := used or re.search(r"(?:Used|temporaries \() ?([\d.]+)G", str(error))):
            raise
        return math.ceil(float(used[1]) * 2**30), 0.0
    memory: Any = compiled.memory_analysis()
    cost: Any = compiled.cost_analysis() or {}
    needed = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    seconds = cost.get("optimal_seconds", 0.0)
    # Each operation that the compiler cannot cost, such as a kernel, adds −1 to that sum.
    return needed, seconds if seconds >= 0 else seconds % 1


def _describe(estimate: Estimate) -> str:
    return (
        f"Roofline estimate, not a measurement: a token moves"
        f" {_gigabytes(estimate.bytes_per_token)} on each chip, in"
        f" {1000 * estimate.seconds_per_token:.1f} ms. A step with one full-length turn an episode"
        f" takes at least {estimate.step_seconds:.1f} s: {estimate.rollout_seconds:.1f} to play and"
        f" {estimate.update_seconds:.1f} to update."
    )


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
