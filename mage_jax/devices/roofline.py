"""The least time that a device's bandwidth and arithmetic allow. Nothing here is measured."""

import dataclasses
import math
from typing import Any

import jax

from mage_jax.config.settings import Settings
from mage_jax.devices import lowering
from mage_jax.devices.placement import Placement
from mage_jax.models.architecture import Architecture
from mage_jax.sampling.programs import SamplerSpec

# The makers' GB/s and dense bfloat16 TFLOP/s, by part of the device's name. The first match counts.
_PEAKS = {
    "v4": (1200, 275), "v5 lite": (819, 197), "v5e": (819, 197), "v5": (2765, 459),
    "v6": (1638, 918), "H100 PCIe": (2000, 756), "H100": (3352, 989), "H200": (4800, 989),
    "A100-SXM4-80GB": (2039, 312), "A100 80GB": (1935, 312), "A100": (1555, 312),
    "A10G": (600, 70), "A10": (600, 125), "L40S": (864, 362), "L40": (864, 181), "L4": (300, 121),
    "RTX 4090": (1008, 165), "RTX 3090": (936, 71),
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Peak:
    """One device's limits. They are NaN for a device that we do not know, such as a CPU."""

    bytes_per_second: float
    flops_per_second: float


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A training step with one turn an episode, in which every prompt and response is full length.

    Attributes:
      bytes_per_token: What one device reads to add a token to each of its rows, halfway through
        their responses.
      seconds_per_token: The time for that.
      rollout_seconds: For all prefill and decoding, with no prefix shared.
    """

    bytes_per_token: int
    seconds_per_token: float
    rollout_seconds: float
    update_seconds: float
    step_seconds: float


def peak_of(device_kind: str) -> Peak:
    known = (peak for name, peak in _PEAKS.items() if name in device_kind)
    gigabytes, teraflops = next(known, (math.nan, math.nan))
    return Peak(gigabytes * 1e9, teraflops * 1e12)


def device_bytes(layout: Any) -> int:
    """What each device holds of a tree of arrays, or of their `ShapeDtypeStruct`s."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(layout)
    )


def decode_bytes(sampler: SamplerSpec, live_tokens: int) -> int:
    """A device's share of the weights, and of `live_tokens` of cache: the least that it reads."""
    shapes = sampler.shapes
    token = device_bytes(sampler.cache_layout) // (shapes.pages * shapes.page_size)
    return device_bytes(lowering.policy_layout(sampler.decoder)) + live_tokens * token


def estimate(settings: Settings, placement: Placement) -> Estimate:
    """Decoding takes the longer of its bytes and its FLOPs; prefill and the update, their FLOPs."""
    rollout, sampler, mesh = settings.rollout, placement.sampler, placement.learner.decoder.mesh
    shape, rows = sampler.decoder.architecture, sampler.shapes.full_rows
    peak = peak_of(mesh.devices.flat[0].device_kind)
    turns = rollout.groups * rollout.group_size * rollout.episodes
    prompt, response = rollout.prompt_tokens, rollout.sequence_tokens - rollout.prompt_tokens

    context = prompt + response // 2
    head = 2 * shape.vocabulary * shape.width
    moved = decode_bytes(sampler, rows * context)
    flops = rows * (_token_flops(shape, context) + head) / sampler.decoder.mesh.size
    token_seconds = max(moved / peak.bytes_per_second, flops / peak.flops_per_second)
    waves = math.ceil(turns / (rows * placement.samplers))

    all_flops = mesh.size * peak.flops_per_second
    prefill = turns * prompt * _token_flops(shape, prompt // 2) / all_flops
    forward = (prompt + response) * _token_flops(shape, (prompt + response) // 2) + response * head
    passes = (2 if settings.model.lora_rank else 3) + settings.learner.remat
    passes += bool(settings.loss.kl_weight)
    playing, update = (
        prefill + waves * response * token_seconds,
        passes * turns * forward / all_flops,
    )
    return Estimate(moved, token_seconds, playing, update, playing + update)


def _token_flops(shape: Architecture, context: int) -> int:
    """One token's forward pass through the layers, when it sees `context` others."""
    return 2 * shape.layer_parameters + 4 * shape.layers * shape.heads * shape.head_size * context
