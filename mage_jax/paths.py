"""Reads a path as a user wrote it."""

import os
from pathlib import Path

from mage_jax.errors import UserError


def local(location: str | os.PathLike) -> Path:
    """The path with a leading `~` expanded."""
    if any(b"\0" in name or len(name) > 255 for name in os.fsencode(location).split(b"/")):
        raise UserError(f"{str(location)!r:.80} is no path: a name in it is too long or holds NUL.")
    try:
        return Path(location).expanduser()
    except RuntimeError as error:
        raise UserError(
            f"'{location}' starts with no known home folder. Write '~/' for your own, or './~' for"
            " a name that starts with a tilde."
        ) from error


def exists(location: str) -> bool:
    """Whether a file or folder is at `location`, on this machine."""
    return bool(location) and local(location).exists()


def is_url(location: str) -> bool:
    """True for a bucket's URL. Raises for any other kind."""
    if "://" in location and not location.startswith("gs://"):
        raise UserError(f"'{location}' is neither a plain path nor a gs:// URL.")
    return "://" in location


def absolute_folder(location: str) -> str:
    """The absolute path of a folder that exists. Anything else, such as a hub id, is unchanged."""
    folder = local(location)
    return str(folder.resolve()) if location and folder.is_dir() else location


def absolute_import_path(name: str) -> str:
    """`file.py:Name` with the file's absolute path. Any other name is unchanged."""
    file, _, attribute = name.rpartition(":")
    return f"{local(file).resolve()}:{attribute}" if file.endswith(".py") else name
