"""What `doctor` found, as JSON and as plain text for a bug report."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any


class Unhealthy(Exception):
    """What a check raises when its result is wrong."""


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclasses.dataclass(frozen=True)
class Findings:
    """The verdict of all hosts, with the first host's figures.

    Attributes:
      system: The versions, the devices and the model.
      measured: Speeds by name. A utilisation is NaN for a device whose peak we do not know.
    """

    system: Mapping[str, str]
    checks: Sequence[Check]
    measured: Mapping[str, float]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        measured = {name: None if math.isnan(x) else x for name, x in self.measured.items()}
        return {"ok": self.ok} | dataclasses.asdict(self) | {"measured": measured}

    def __str__(self) -> str:
        paragraphs = (
            [f"{name:<10}{value}" for name, value in self.system.items()],
            [f"{'ok' if c.ok else 'FAILED':<10}{c.name}: {c.detail}" for c in self.checks],
            [f"{name:<36}{_figure(name, value)}" for name, value in self.measured.items()],
        )
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _figure(name: str, value: float) -> str:
    if math.isnan(value):
        return "unknown peak"
    if name.endswith("utilisation"):
        return f"{value:.0%}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
