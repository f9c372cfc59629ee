"""What the built-in games share: the held-out split, and checks of options and files."""

import hashlib
import importlib.util
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from mage_jax.errors import UserError

Task = TypeVar("Task")

MAX_TURNS = 1000

_HELD_OUT_BELOW = 2**64 // 5


def fingerprint(text: str) -> int:
    """A 64-bit hash that, unlike `hash`, is the same in every process."""
    encoded = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest())


def is_held_out(identity: str) -> bool:
    """True for a fifth of all tasks. It depends on the task alone, so no seed can leak one."""
    return fingerprint(identity) < _HELD_OUT_BELOW


def split(tasks: Iterable[Task], identity: Callable[[Task], str]) -> tuple[list[Task], list[Task]]:
    """The training and the held-out tasks, each without repeats and in a fixed random order.

    Where `is_held_out` would leave one side empty, the task nearest to it changes sides. A single
    task has to serve both.
    """
    by_fingerprint = {fingerprint(identity(task)): task for task in tasks}
    ordered = [by_fingerprint[number] for number in sorted(by_fingerprint)]
    if len(ordered) < 2:
        return ordered, ordered
    held_out = sum(number < _HELD_OUT_BELOW for number in by_fingerprint)
    held_out = min(max(held_out, 1), len(ordered) - 1)
    return ordered[held_out:], ordered[:held_out]


def check_integer(option: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise UserError(
            f"game.options.{option} must be a whole number from {least} to {most}, not {value!r}."
        )
    return value


def read_count(option: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise UserError(f"The option {option} must be a whole number from 1: {value!r}.")
    return value


def check_text(option: str, value: object) -> str:
    if not isinstance(value, str | Path):
        raise UserError(f"game.options.{option} must be text, not {value!r}.")
    return str(value)


def require_extra(extra: str, modules: Iterable[str]) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"The game '{extra}' needs the module '{module}', which is an extra: "
                f"pip install 'mage-jax[{extra}]'"
            )


def read_bytes(path: Path, max_megabytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > max_megabytes * 2**20:
                raise UserError(
                    f"{path} is over the limit of {max_megabytes} MB. Use a part of it."
                )
            return file.read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path, max_megabytes: int) -> Any:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(read_bytes(path, max_megabytes))
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise UserError(f"{where}: not valid JSON ({error.msg}).") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not Unicode text. Save it as UTF-8.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: not readable as JSON ({error}).") from error
