"""File operations that work on a disk and on a bucket, which can neither append nor rename."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from etils import epath

from mage_jax import paths


def resolve(location: str | os.PathLike) -> epath.Path:
    """A bucket's URL as it is, which `pathlib` would mangle; any other path made absolute."""
    text = os.fspath(location)
    return epath.Path(text if paths.is_url(text) else paths.local(text).resolve())


def is_bucket(path: epath.Path) -> bool:
    return "://" in str(path)


def write(path: epath.Path, contents: str | bytes) -> None:
    """Replaces a file in one step, so that a kill leaves either the old one or the new."""
    data = contents.encode() if isinstance(contents, str) else contents
    if is_bucket(path):  # An object appears only once it is whole.
        with _as_os_errors(path):
            path.write_bytes(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(path.parent, f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def append(path: epath.Path, text: str) -> None:
    if is_bucket(path):
        write(path, read(path) + text)
        return
    with path.open("ab") as file:
        file.write(text.encode())


def read(path: epath.Path) -> str:
    """The text of a file, or nothing if there is none."""
    try:
        with _as_os_errors(path):
            return path.read_bytes().decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


@contextlib.contextmanager
def _as_os_errors(path: epath.Path) -> Iterator[None]:
    """Turns the errors of a bucket's client, such as gcsfs's `HttpError`, into `OSError`s."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"Cannot reach {path}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def on_disk(folder: epath.Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """For tools that can write only to a disk.

    Gives a local folder that stands for `folder`, and a function that brings `folder` up to date.
    """
    if not is_bucket(folder):
        yield Path(folder), lambda: None
        return
    with tempfile.TemporaryDirectory() as staging:
        try:
            yield Path(staging), lambda: _upload(Path(staging), folder)
        finally:
            _upload(Path(staging), folder)


def _upload(folder: Path, to: epath.Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            write(to / file.relative_to(folder).as_posix(), file.read_bytes())
