"""The edge between `ml_collections` configs and the frozen, checked `Settings`."""

import dataclasses
import difflib
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from mage_jax.config.settings import Settings
from mage_jax.errors import UserError

OPTIONS, MIXTURE = "game.options", "game.mixture"
STRINGS = tuple[str, ...]
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    STRINGS: "a tuple of strings",
    dict[str, Any]: "a dictionary",
}
_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "one_of": (lambda value, options: value in options, "one of"),
}
_MOST_EPISODES = 10**7  # Of one step or evaluation, all of which are in memory at once.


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


def default_config() -> ConfigDict:
    """Every field at its default. A misspelt field raises, except under `game.options`."""
    return to_config(Settings())


def to_config(settings: Settings) -> ConfigDict:
    """The inverse of `freeze`."""
    config = Config.nested(dataclasses.asdict(settings)).lock()
    config.game.options.unlock()
    config.game.mixture.unlock()
    return config


def fields(kind: Any = Settings, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    """Every field that holds a value, under its dotted name."""
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as one dictionary with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= (
            flatten(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {prefix + name: value}
        )
    return flat


def freeze(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """Checks the type and range of every field. Missing ones take their defaults."""
    settings = _build(Settings, config.to_dict() if isinstance(config, ConfigDict) else config, "")
    _check_episodes(settings)
    return settings


def _check_episodes(settings: Settings) -> None:
    """Refuses fields that are each in their range, but multiply to more than a machine can play."""
    rollout, evaluation = settings.rollout, settings.eval
    in_groups = rollout.groups * rollout.group_size * rollout.episodes
    counts = {
        "rollout.groups × rollout.group_size × rollout.episodes": in_groups,
        "eval.tasks × eval.episodes": evaluation.tasks * (evaluation.episodes or rollout.episodes),
        "warm_start.batch × rollout.episodes": settings.warm_start.batch * rollout.episodes,
    }
    for product, count in counts.items():
        if count > _MOST_EPISODES:
            raise UserError(f"{product} must be at most {_MOST_EPISODES:,}, not {count:,}.")


def _build(kind: Any, values: Any, prefix: str) -> Any:
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix[:-1] or 'A config'} must be a section, not {values!r}.")
    known = {field.name: field for field in dataclasses.fields(kind)}
    built = {}
    for name, value in values.items():
        if name not in known:
            raise unknown_field(prefix + name)
        if dataclasses.is_dataclass(known[name].type):
            built[name] = _build(known[name].type, value, f"{prefix}{name}.")
        else:
            built[name] = _checked(prefix + name, plain(value), known[name])
    return kind(**built)


def _checked(name: str, value: Any, field: dataclasses.Field) -> Any:
    kind: Any = field.type
    if kind == float | None:
        if value is None:
            return None
        kind = float
    if kind in (int, float):
        fits = type(value) in (int, float) and abs(value) < 1e308 and kind(value) == value
    elif kind == STRINGS:
        fits = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    elif name in (OPTIONS, MIXTURE):
        fits = isinstance(value, dict)
    else:
        fits = isinstance(value, kind)
    if not fits:
        raise UserError(f"{name} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    for key, (holds, wording) in _LIMITS.items():
        if key in field.metadata and not holds(value, field.metadata[key]):
            raise UserError(f"{name} must be {wording} {field.metadata[key]}, not {value!r}.")
    if "placeholders" in field.metadata:
        _check_placeholders(name, value, ("default", *field.metadata["placeholders"]))
    return as_stored(name, value) if name in (OPTIONS, MIXTURE) else kind(value)


def _check_placeholders(name: str, template: str, known: Sequence[str]) -> None:
    rest = re.sub(r"\{\{|\}\}|\{(?:" + "|".join(known) + r")\}", "", template)
    if stray := re.search(r"\{[^{}\n]*\}|[{}]", rest):
        listed = ", ".join(f"{{{each}}}" for each in known)
        raise UserError(
            f"{name} holds '{stray[0]}', but its placeholders are {listed}. Write a brace that is"
            " only text twice."
        )


def as_stored(name: str, value: Any) -> Any:
    """A game option as it will come back from config.json, but with tuples for lists."""
    value = plain(value)
    if isinstance(value, dict):
        if not all(isinstance(key, str) and "." not in key for key in value):
            raise UserError(f"{name} must be keyed by text without dots, not {value!r}.")
        return {key: as_stored(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(as_stored(name, item) for item in value)
    if not (value is None or isinstance(value, str | int | float)):
        raise UserError(f"{name} must be made of numbers, text and tuples, not {value!r}.")
    return value


def unknown_field(name: str) -> UserError:
    """The error for a misspelt field. It suggests one from any section, which is often the slip."""
    known = [each for each, _ in fields()]
    last = name.rpartition(".")[2]
    moved = [each for each in known if each.rpartition(".")[2] == last]
    nearest = difflib.get_close_matches(name, moved or known, n=1, cutoff=0.9 if moved else 0)
    choices = " or ".join(f"'{each}'" for each in nearest or sorted(moved))
    return UserError(f"Unknown config field '{name}'. Did you mean {choices}?")
