"""Reads a path as a user wrote it, and tells whether what is there has changed."""

import hashlib
import os
from collections.abc import Iterable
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


def fingerprint(location: str | os.PathLike) -> str | None:
    """Of a file's contents, or of the names and sizes in a folder. None if neither is there."""
    if is_url(os.fspath(location)):
        from etils import epath  # Slow to import.

        path = epath.Path(location)
        found = list(path.glob("*")) if path.is_dir() else [path] * path.exists()
        return _hash(f"{each.name} {each.stat().length}" for each in found) if found else None
    if (folder := Path(location)).is_dir():
        files = (each for each in folder.rglob("*") if each.is_file())
        return _hash(f"{each.relative_to(folder)} {each.stat().st_size}" for each in files)
    return contents_fingerprint([folder]) if folder.is_file() else None


def contents_fingerprint(files: Iterable[Path]) -> str:
    """Of every byte of `files`."""

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "blake2b").hexdigest()

    return _hash(map(digest, files))


def _hash(texts: Iterable[str]) -> str:
    return hashlib.blake2b(os.fsencode("\n".join(sorted(texts))), digest_size=16).hexdigest()
