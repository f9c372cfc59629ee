"""The frequencies of rotary embeddings, and the ways to stretch them over a longer context.

The fields of each scaling have the names that they have in `config.json`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mage_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Slows every wave by `factor` (Chen et al., arXiv 2306.15595)."""

    rope_type: ClassVar[str] = "linear"
    factor: float

    def kept(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """For each wave, the share of its frequency that is not divided by `factor`."""
        return np.zeros_like(frequencies)


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Keeps the waves that turn often within the original context, and slows the others."""

    rope_type: ClassVar[str] = "llama3"
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def kept(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])


@dataclasses.dataclass(frozen=True)
class YarnScaling:
    """YaRN (Peng et al., arXiv 2309.00071), which also scales queries and keys.

    Waves that turn `beta_fast` times within the original context stay, those that turn `beta_slow`
    times are slowed, and those between are mixed by their index.
    """

    rope_type: ClassVar[str] = "yarn"
    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True

    def kept(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        waves, context = len(frequencies), self.original_max_position_embeddings
        low, high = (
            waves * math.log(context / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * waves - 1)
        return 1 - np.clip((np.arange(waves) - low) / (high - low or 0.001), 0, 1)


Scaling = LinearScaling | Llama3Scaling | YarnScaling
_SCALINGS = {kind.rope_type: kind for kind in (LinearScaling, Llama3Scaling, YarnScaling)}


@dataclasses.dataclass(frozen=True)
class Rope:
    """The rotary settings of a layer."""

    theta: float
    scaling: Scaling | None = None

    def frequencies(self, head_size: int) -> np.ndarray:
        """The angle by which each pair of features turns from one position to the next."""
        frequencies = self.theta ** -(np.arange(0, head_size, 2) / head_size)
        if self.scaling:
            kept = self.scaling.kept(frequencies, self.theta)
            frequencies = frequencies * (kept + (1 - kept) / self.scaling.factor)
        return frequencies.astype(np.float32)

    @property
    def amplitude(self) -> float:
        """What the cosines and sines are multiplied by."""
        return self.scaling.attention_factor if isinstance(self.scaling, YarnScaling) else 1.0


def read_rope(parameters: Mapping[str, Any]) -> Rope:
    """Reads the `rope_parameters` of a config. Raises `KeyError` for one that is missing."""
    given = {key: value for key, value in parameters.items() if value is not None}
    kind, theta = given.get("rope_type", "default"), float(given["rope_theta"])
    if given.get("partial_rotary_factor", 1) != 1:
        raise UserError("Models that set partial_rotary_factor are not supported.")
    if kind == "default":
        return Rope(theta)
    if kind not in _SCALINGS:
        raise UserError(
            f"RoPE scaling '{kind}' is not supported. These are: {', '.join(_SCALINGS)}."
        )
    if kind == "yarn":
        given.setdefault("attention_factor", _yarn_attention_factor(given))
    fields = {
        field.name: given[field.name]
        for field in dataclasses.fields(_SCALINGS[kind])
        if field.name in given or field.default is dataclasses.MISSING
    }
    return Rope(theta, _SCALINGS[kind](**fields))


def _yarn_attention_factor(given: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(given["factor"], 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return (1 + given["mscale"] * growth) / (1 + given["mscale_all_dim"] * growth)
    return 1 + growth


def write_scaling(scaling: Scaling | None) -> dict[str, Any] | None:
    """The `rope_scaling` of transformers 4."""
    return {"rope_type": scaling.rope_type, **dataclasses.asdict(scaling)} if scaling else None


def write_rope(rope: Rope) -> dict[str, Any]:
    """The `rope_parameters` of transformers 5."""
    return (write_scaling(rope.scaling) or {"rope_type": "default"}) | {"rope_theta": rope.theta}
