"""Keeps a second run out of a work directory, without ever letting a dead run block a resume."""

import contextlib
import fcntl
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from mage_jax.errors import RunError, UserError
from mage_jax.workdir import storage

LOCK_FILE = ".lock"
LEASE_SECONDS = 60.0


@contextlib.contextmanager
def locked(folder: epath.Path, token: str) -> Iterator[None]:
    """Holds `folder`, whose lock file starts with `token` meanwhile."""
    hold = _lease if storage.is_bucket(folder) else _file_lock
    with hold(folder / LOCK_FILE, token):
        yield


def holder(folder: epath.Path) -> str:
    """The token of the run that holds or last held `folder`."""
    return storage.read(folder / LOCK_FILE).partition(" ")[0]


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
    if found := storage.read(path):
        logging.getLogger(__name__).warning("Waiting for an earlier run's lease to expire.")
        for _ in range(12):
            time.sleep(LEASE_SECONDS / 12)
            if storage.read(path) not in (found, ""):
                raise _in_use(path)
    released = threading.Event()

    def renew() -> None:
        for count in itertools.count():
            if released.wait(LEASE_SECONDS / 6):
                return
            # A bucket's client raises errors of its own. The next try comes well before the expiry.
            with contextlib.suppress(Exception):
                if holder(path.parent) == token:
                    storage.write(path, f"{token} {count}")

    storage.write(path, token)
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
