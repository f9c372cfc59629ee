"""Describes a Cloud TPU slice to the TPU compiler, which then runs without the hardware."""

import dataclasses
import importlib.util
import re

import jax
from jax.experimental import topologies

from mage_jax.errors import UserError

_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}


@dataclasses.dataclass(frozen=True)
class _Generation:
    """The number in a type's name counts `cores` for each chip."""

    compiler_name: str
    cores: int
    gigabytes: int
    shapes: dict[int, str]


_GENERATIONS = {
    "v4": _Generation("v4", 2, 32, _CUBIC),
    "v5e": _Generation("v5e", 1, 16, _FLAT),
    "v5litepod": _Generation("v5e", 1, 16, _FLAT),
    "v5p": _Generation("v5p", 2, 95, _CUBIC),
    "v6e": _Generation("v6e", 1, 32, _FLAT),
}


def chip_bytes(name: str) -> int:
    """The memory of each chip of the slice called `name`."""
    return _parse(name)[0].gigabytes * 10**9


def describe(name: str) -> tuple[list[jax.Device], list[jax.Device]]:
    """All the chips of the slice called `name`, and those of one host."""
    generation, chips = _parse(name)
    if not importlib.util.find_spec("libtpu"):
        raise UserError("plan needs the TPU compiler: pip install 'mage-jax[tpu]'")
    chips_per_host = chips if generation.cores == 1 and chips <= 8 else 4
    # Without hardware the compiler takes no part of a slice, so a host is described by itself.
    devices, host = (
        topologies.get_topology_desc(
            f"{generation.compiler_name}:{generation.shapes[each]}",
            "tpu",
            chip_config_name="megacore" if generation.cores == 2 else "default",
            chips_per_host_bounds={1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 4, 1)}[chips_per_host],
        ).devices
        for each in (chips, chips_per_host)
    )
    return devices, host


def _parse(name: str) -> tuple[_Generation, int]:
    match = re.fullmatch(r"(\w+)-(\d+)", name)
    generation = _GENERATIONS.get(match[1]) if match else None
    if not match or not generation:
        raise UserError(
            f"Unknown topology '{name}'. Write a TPU slice like v4-32, v5e-16, v5p-8 or v6e-16, or"
            " one of the cards h100, a100, l4 and rtx4090, with an optional count as in h100x8."
        )
    sizes = {chips * generation.cores: chips for chips in generation.shapes}
    if int(match[2]) not in sizes:
        raise UserError(f"Unknown topology '{name}'. The sizes of {match[1]} are {list(sizes)}.")
    return generation, sizes[int(match[2])]
