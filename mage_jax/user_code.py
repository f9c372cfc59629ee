"""Imports what a config names as `module:name` or `file.py:name`."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from mage_jax import paths
from mage_jax.errors import UserError, origin


def import_object(path: str) -> Any:
    """The object at `path`, or None if its module has no such name."""
    source, _, attribute = path.rpartition(":")
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (ImportError, OSError, SyntaxError) as error:
        raise UserError(f"Cannot import '{path}': {error}.") from error
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot import '{path}'. {origin(error)}") from error
    return getattr(module, attribute, None)


def import_function(path: str, field: str) -> Callable:
    """The function at `path`, which is the value of the config's `field`."""
    if ":" not in path:
        raise UserError(f"{field} must be 'file.py:name' or 'module:name', not '{path}'.")
    if not callable(function := import_object(path)):
        raise UserError(f"{field} is '{path}', but there is no such function.")
    return function


@functools.cache
def _import_file(file: str) -> Any:
    path = paths.local(file).resolve()
    spec = importlib.util.spec_from_file_location(f"_mage_jax_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dataclasses look their module up while it runs.
    spec.loader.exec_module(module)
    return module
