"""Loads a config from a preset or from a user's Python file."""

import contextlib
import runpy
import traceback
from pathlib import Path

from ml_collections import ConfigDict

from mage_jax import paths, user_code
from mage_jax.errors import UserError, unknown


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
