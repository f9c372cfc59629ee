"""Sets config fields from the text of command-line flags."""

import ast
import copy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mage_jax.config.checking import MIXTURE, OPTIONS, STRINGS, as_stored, fields, unknown_field
from mage_jax.errors import UserError


def override(config: ConfigDict, texts: Mapping[str, str]) -> ConfigDict:
    """A copy of `config` with dotted fields set from the text of command-line flags."""
    config, known = copy.deepcopy(config), dict(fields())
    for name, text in texts.items():
        *parents, last = name.split(".")
        is_free = ".".join(parents) == OPTIONS or name.startswith(f"{MIXTURE}.")
        if not is_free and name not in known:
            raise unknown_field(name)
        section = config
        with config.unlocked(), config.ignore_type():
            for parent in parents:
                if parent not in section:
                    section[parent] = ConfigDict(type_safe=False)
                section = section[parent]
                if not isinstance(section, ConfigDict):
                    raise UserError(f"Cannot set {name}, since {parent} is {section!r}.")
            value = _parse(text, known[name].type if name in known else Any)
            section[last] = as_stored(name, value) if isinstance(value, dict) else value
    return config


def _parse(text: str, kind: Any) -> Any:
    """The value that `text` most plausibly means. `freeze` refuses it if its type is wrong."""
    if kind is str:
        return text
    if kind == STRINGS and not text.lstrip().startswith(("(", "[")):
        return tuple(item.strip() for item in text.split(",") if item.strip())
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):  # As its docs list.
        return text
