"""The users' memories and open episodes, in one SQLite file. Each change is whole or absent."""

import json
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mage_jax.errors import UserError
from mage_jax.rollout.records import MemoryState

FORMAT = 1
_APPLICATION = int.from_bytes(b"MAGE")
_EPISODE_BYTES = 2**18
_TABLES = """
CREATE TABLE design (name TEXT NOT NULL);
CREATE TABLE memories (user TEXT PRIMARY KEY, state TEXT NOT NULL, last_digest BLOB);
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    user TEXT NOT NULL,
    digest BLOB NOT NULL,
    events TEXT NOT NULL,
    UNIQUE (user, digest)
)"""

_SET_MEMORY = """
INSERT INTO memories VALUES (:user, :state, (SELECT digest FROM messages WHERE id = :last))
ON CONFLICT (user) DO UPDATE
SET state = excluded.state, last_digest = coalesce(excluded.last_digest, last_digest)"""


class OpenEpisode(NamedTuple):
    """The `events` since a user's last feedback, up to the message whose id is `last`."""

    events: tuple[str, ...]
    last: int


class Store:
    """Holds `file` for this process alone. A change is on the disk when its method returns.

    Args:
      design: The kind of memory, since one's state means nothing to another.
    """

    def __init__(self, file: Path, design: str) -> None:
        try:
            os.close(os.open(file, os.O_CREAT | os.O_RDWR, 0o600))
            self._database = sqlite3.connect(file, timeout=2, check_same_thread=False)
        except OSError as error:
            raise UserError(f"Cannot open {file}: {error.strerror}. Give --memory=FILE.") from error
        try:
            self._prepare(file, design)
        except BaseException as error:
            self._database.close()
            if not isinstance(error, sqlite3.Error):
                raise
            is_locked = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            cause = "another server is using it" if is_locked else error
            raise UserError(f"Cannot keep memories in {file}: {cause}.") from error

    def memory(self, user: str) -> MemoryState:
        query = "SELECT state FROM memories WHERE user = ?"
        found = self._database.execute(query, (user,)).fetchone()
        return json.loads(found[0]) if found else ()

    def episode(self, user: str) -> OpenEpisode:
        query = "SELECT id, events FROM messages WHERE user = ? ORDER BY id"
        rows = self._database.execute(query, (user,)).fetchall()
        events = tuple(event for _, stored in rows for event in json.loads(stored))
        return OpenEpisode(events, rows[-1][0] if rows else 0)

    def add_messages(self, user: str, told: Sequence[tuple[bytes, tuple[str, ...]]]) -> None:
        """Adds what `messages.tell` gives to the open episode, less what that holds already.

        A conversation that goes on after feedback is not told again. An episode that is too long
        loses its middle, as the prompt about it would.
        """
        query = "SELECT last_digest FROM memories WHERE user = ?"
        (closed,) = self._database.execute(query, (user,)).fetchone() or (None,)
        earlier = [digest for digest, _ in told[:-1]]
        told = told[earlier.index(closed) + 1 :] if closed in earlier else told
        rows = [(user, digest, json.dumps(events)) for digest, events in told]
        with self._database as database:
            database.executemany(
                "INSERT OR IGNORE INTO messages (user, digest, events) VALUES (?, ?, ?)", rows
            )
            query = "SELECT id, length(events) FROM messages WHERE user = ? ORDER BY id"
            sizes = database.execute(query, (user,)).fetchall()
            excess = sum(size for _, size in sizes) - _EPISODE_BYTES
            for number, size in sizes[1:-1]:
                if excess > 0:
                    database.execute("DELETE FROM messages WHERE id = ?", (number,))
                    excess -= size

    def set_memory(self, user: str, state: MemoryState, last: int = 0) -> None:
        """Also ends the user's episode, up to the message `last`."""
        with self._database as database:
            database.execute(_SET_MEMORY, {"user": user, "state": json.dumps(state), "last": last})
            database.execute("DELETE FROM messages WHERE user = ? AND id <= ?", (user, last))

    def erase(self, user: str) -> None:
        """Leaves none of the user's text in the file, or in its journal."""
        with self._database as database:
            database.execute("DELETE FROM memories WHERE user = ?", (user,))
            database.execute("DELETE FROM messages WHERE user = ?", (user,))
        self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._database.close()

    def _prepare(self, file: Path, design: str) -> None:
        database = self._database

        def value_of(query: str) -> int | str:
            return database.execute(query).fetchone()[0]

        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        is_new = not value_of("SELECT count(*) FROM sqlite_master")
        if not is_new and value_of("PRAGMA application_id") != _APPLICATION:
            raise UserError(f"{file} is some other database. Give another --memory=FILE.")
        if not is_new and (found := value_of("PRAGMA user_version")) != FORMAT:
            raise UserError(
                f"{file} has format {found}, and this mage-jax reads {FORMAT}. Upgrade."
            )
        for setting in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
            database.execute(f"PRAGMA {setting}")
        with database:
            database.execute("BEGIN EXCLUSIVE")
            if is_new:
                marks = (
                    f"PRAGMA application_id = {_APPLICATION}",
                    f"PRAGMA user_version = {FORMAT}",
                )
                for statement in (*_TABLES.split(";"), *marks):
                    database.execute(statement)
                database.execute("INSERT INTO design VALUES (?)", (design,))
        if (stored := value_of("SELECT name FROM design")) != design:
            raise UserError(
                f"{file} holds memories of the design '{stored}', and this run's is '{design}'."
                " Give another --memory=FILE."
            )
