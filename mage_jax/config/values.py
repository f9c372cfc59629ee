"""Accepts NumPy's numbers and `pathlib`'s paths wherever a config takes Python's own."""

import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict


def plain(value: Any) -> Any:
    """A path as text, an array or its scalar as a list or a number, and anything else as it is."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


class Config(ConfigDict):
    """A `ConfigDict` whose check of types lets through whatever means the right type."""

    @classmethod
    def nested(cls, values: Mapping[str, Any]) -> "Config":
        """The config of `values`, in which each dictionary is a section."""
        return cls(
            {name: cls.nested(x) if isinstance(x, dict) else x for name, x in values.items()}
        )

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, ConfigDict):  # A section may be replaced by one of the base class.
            with self.ignore_type():
                return super().__setitem__(key, value)
        value = plain(value)
        if type(value) is float and value.is_integer() and type(self.get(key)) is int:
            value = int(value)
        return super().__setitem__(key, value)
