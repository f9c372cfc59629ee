"""Imports what a config names as `module:name` or `file.py:name`."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mage_jax import paths
from mage_jax.errors import UserError, origin

_PREFIX = "_mage_jax_user_"
_files: dict[Path, ModuleType] = {}
_folders: list[str] = []  # Those that were added to the import path.
_sources: dict[str, tuple[Path, bytes]] = {}  # Of the user's modules, as they were imported.


def import_object(path: str) -> Any:
    """The object at `path`, or None if its module has no such name."""
    source, _, attribute = path.rpartition(":")
    try:
        with printing_to_stderr():
            module = _import_file(source) if source.endswith(".py") else _import_module(source)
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


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Sends what the block prints, or a program that it starts, to standard error."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def with_neighbours(file: Path) -> Iterator[None]:
    """Lets `file`, which the block runs, import the modules beside it, both now and later.

    They come after installed packages, and before the neighbours of any file that ran earlier.
    """
    folder = file.resolve().parent
    if str(folder) in _folders or str(folder) not in sys.path:
        _folders[:] = dict.fromkeys([str(folder), *_folders])
        sys.path[:] = [entry for entry in sys.path if entry not in _folders] + _folders
    for name, (path, _) in list(_sources.items()):
        top = folder / name.partition(".")[0]
        namesake = top.with_suffix(".py").is_file() or (top / "__init__.py").is_file()
        if namesake and not _is_found_in(folder, name, path):
            _forget(name)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        _note_sources(folder)


def imported_beside(file: Path) -> list[Path]:
    """`file`, and the user's modules that have been imported from its folder, or from within it."""
    folder = file if file.is_dir() else file.parent
    beside = (path for path, _ in _sources.values() if path.is_relative_to(folder))
    return list(dict.fromkeys([*[file] * file.is_file(), *beside]))


def forget_edited() -> None:
    """If any of the user's files has changed, has all of them run again when next imported."""
    edited = [
        path for path, text in _sources.values() if path.is_file() and path.read_bytes() != text
    ]
    if not edited:
        return
    for path in edited:  # Compiled code passes for current if the size and the second are the same.
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    for name in list(_sources):
        _forget(name)
    _files.clear()


def _forget(name: str) -> None:
    del _sources[name]
    sys.modules.pop(name, None)


def _import_file(file: str) -> ModuleType:
    path = paths.local(file).resolve()
    if path not in _files:
        name = f"{_PREFIX}{len(_files)}_{path.stem}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module, source = importlib.util.module_from_spec(spec), path.read_bytes()
        sys.modules[name] = module  # Dataclasses look their module up while it runs.
        with with_neighbours(path):
            exec(compile(source, path, "exec"), vars(module))
        _files[path], _sources[name] = module, (path, source)
    return _files[path]


def _import_module(name: str) -> ModuleType:
    module = importlib.import_module(name)
    file = getattr(module, "__file__", None)
    theirs = name.partition(".")[0] in {"mage_jax", *sys.stdlib_module_names}
    if file and not theirs and name not in _sources:
        path = Path(file)
        root = path.parents[name.count(".") + (path.stem == "__init__")]
        if root.name not in ("site-packages", "dist-packages"):
            _note_sources(root)
    return module


def _note_sources(folder: Path) -> None:
    """Notes the text of each module that has been imported from `folder`."""
    for name, module in sys.modules.copy().items():  # Another thread may be importing.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if name in _sources or name.partition(".")[0] == "mage_jax":
            continue
        if file and file.startswith(str(folder)) and _is_found_in(folder, name, Path(file)):
            with contextlib.suppress(OSError):  # It may have been deleted since.
                _sources[name] = Path(file), Path(file).read_bytes()


def _is_found_in(folder: Path, name: str, file: Path) -> bool:
    stem = folder.joinpath(*name.split("."))
    return file in (stem.with_suffix(".py"), stem / "__init__.py")
