"""How a field and a nested section are declared."""

import dataclasses
from typing import Any


def setting(default: Any, doc: str, **limits: Any) -> Any:
    """A documented field. `limits` are `least`, `above`, `most`, `one_of` or `placeholders`."""
    return dataclasses.field(default_factory=lambda: default, metadata={"doc": doc, **limits})


def part(kind: type) -> Any:
    """A nested section."""
    return dataclasses.field(default_factory=kind)
