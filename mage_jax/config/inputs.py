"""Where a config's values come from: a preset or a Python file, flags, and a file of prompts."""

import ast
import contextlib
import copy
import dataclasses
import runpy
import tomllib
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mage_jax import paths, user_code
from mage_jax.config.settings import DEFAULT, PromptSettings
from mage_jax.config.validation import (
    MIXTURE,
    OPTIONS,
    STRINGS,
    as_stored,
    fields,
    freeze,
    unknown_field,
)
from mage_jax.errors import UserError, unknown

TEMPLATES = tuple(
    field.name for field in dataclasses.fields(PromptSettings) if "placeholders" in field.metadata
)


def get_config(name: str) -> ConfigDict:
    """Loads a config.

    Args:
      name: A preset's name or the path of a Python file. Anything after a following `:` is passed
        to its `get_config`.
    """
    source, colon, argument = name.partition(":")
    if not source.isidentifier():  # A file, in whose path there may be colons too.
        stem, colon, argument = name.partition(".py:")
        source = f"{stem}.py" if colon else name
    path = paths.local(source) if source.lower().endswith(".py") else _preset_path(source)
    if not path.is_file():
        raise UserError(f"There is no config file at '{source}'.")
    arguments = [argument] if colon else []
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(user_code.printing_to_stderr())
            if source.lower().endswith(".py"):
                user_code.forget_edited()
                stack.enter_context(user_code.with_neighbours(path))
            config = runpy.run_path(str(path))["get_config"](*arguments)
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        if lines or not isinstance(error, KeyError | TypeError):
            problem = f"{type(error).__name__}: {error}"
        elif isinstance(error, KeyError):
            problem = "it must define get_config()."
        else:
            problem = "it takes no ':argument'." if colon else f"write '{source}:ARGUMENT'."
        raise UserError(f"Config '{source}'{''.join(lines[-1:])}: {problem}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in '{source}' must return an ml_collections.ConfigDict.")
    return config


def _preset_path(name: str) -> Path:
    package = Path(__file__).parents[1]
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    presets = {path.stem: path for path in folder.glob("[!_]*.py")}
    if name not in presets:
        raise unknown("preset", name, presets)
    return presets[name]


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


def with_file_read(prompts: PromptSettings) -> PromptSettings:
    """`prompts` with the file's wording in place of its name, so that a run does not need it."""
    wording = read_wording(prompts.file) if prompts.file else {}
    unset = {name: text for name, text in wording.items() if getattr(prompts, name) == DEFAULT}
    return dataclasses.replace(prompts, file="", **unset)


def read_wording(file: str) -> dict[str, str]:
    """The templates in a TOML file of prompts."""
    try:
        written = tomllib.loads(paths.local(file).read_text(encoding="utf-8-sig"))
        for name in written.keys() - set(TEMPLATES):
            raise unknown("prompt", name, TEMPLATES)
        checked = freeze({"prompts": written}).prompts
    except (OSError, ValueError, RecursionError, UserError) as error:
        raise UserError(f"Cannot use the prompts in {file}: {error}") from error
    # A string of several lines ends with a line break, which is no part of the wording.
    return {name: getattr(checked, name).removesuffix("\n") for name in written}
