"""Files and a lock that work on a disk and on a bucket, which can neither append nor rename."""

import contextlib
import fcntl
import itertools
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from etils import epath

from mage_jax import paths
from mage_jax.errors import RunError, UserError

LOCK_FILE = ".lock"
LEASE_SECONDS = 60.0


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


def copy(source: epath.Path, to: epath.Path) -> None:
    """Copies a file, or a folder with all that is in it."""
    if source.is_dir():
        for each in source.iterdir():
            copy(each, to / each.name)
    else:
        write(to, source.read_bytes())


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


@contextlib.contextmanager
def locked(folder: epath.Path, token: str) -> Iterator[None]:
    """Holds `folder`, whose lock file starts with `token` meanwhile."""
    hold = _lease if is_bucket(folder) else _file_lock
    with hold(folder / LOCK_FILE, token):
        yield


def holder(folder: epath.Path) -> str:
    """The token of the run that holds or last held `folder`."""
    return read(folder / LOCK_FILE).partition(" ")[0]


def check_held(folder: epath.Path, token: str) -> None:
    """A run that stalls for longer than its lease can lose the folder, and must not write again."""
    if holder(folder) != token:
        raise RunError(f"This run has lost its lock on {folder}; another may be using it now.")


def _in_use(path: epath.Path) -> UserError:
    return UserError(f"Another run is using {path.parent}. Stop it, or choose another --workdir.")


@contextlib.contextmanager
def _file_lock(path: epath.Path, token: str) -> Iterator[None]:
    """The kernel lifts this lock when its process dies."""
    with Path(path).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(path) from None
        file.truncate(0)
        file.write(token)
        file.flush()
        yield


@contextlib.contextmanager
def _lease(path: epath.Path, token: str) -> Iterator[None]:
    """A live run keeps rewriting its lease. Watching for that needs no clocks to agree."""
    if found := read(path):
        logging.getLogger(__name__).warning("Waiting for an earlier run's lease to expire.")
        for _ in range(12):
            time.sleep(LEASE_SECONDS / 12)
            if read(path) not in (found, ""):
                raise _in_use(path)
    released = threading.Event()

    def renew() -> None:
        for count in itertools.count():
            if released.wait(LEASE_SECONDS / 6):
                return
            # A bucket's client raises errors of its own. The next try comes well before the expiry.
            with contextlib.suppress(Exception):
                if holder(path.parent) == token:
                    write(path, f"{token} {count}")

    write(path, token)
    time.sleep(LEASE_SECONDS / 30)  # Of two runs that start together, the later write wins.
    if holder(path.parent) != token:
        raise _in_use(path)
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        with contextlib.suppress(Exception):  # A lease that is left behind only expires.
            if holder(path.parent) == token:  # After a long stall it may be another run's.
                path.unlink(missing_ok=True)
