"""Numbered bundles of arrays and JSON, through Orbax. No other module knows Orbax's API."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from mage_jax.errors import RunError

_NOTES = "notes"
_BARRIER_SECONDS = 1200
# Failures of the network, of permissions or of memory, which must never cost a good checkpoint.
_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
    "|(Permission|Memory|Timeout|Connection|Http|Refresh)Error"
    "|Input/output error|Stale file handle|Too many open files"
)


class DamagedCheckpoint(Exception):
    """A bundle is missing or cannot be read as asked."""


class CheckpointStore:
    """A folder of bundles. A bundle appears whole or not at all. All hosts call every method."""

    def __init__(
        self, folder: epath.Path, keep: int | None = None, read_only: bool = False
    ) -> None:
        self.folder = folder
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep),
            # A snapshot can be owed for a step before the newest one, after a resume.
            should_save_fn=lambda step, latest: True,
            read_only=read_only,
            create=not read_only,
            cleanup_tmp_directories=not read_only,
            async_options=ocp.AsyncOptions(timeout_secs=_BARRIER_SECONDS),
            # Two stores that save the same step would otherwise wait at each other's barriers.
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                barrier_sync_key_prefix=folder.name
            ),
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, arrays: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        """Copies the arrays off the devices, then writes them in the background."""
        self.wait()
        items: dict[str, Any] = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        items[_NOTES] = ocp.args.JsonSave(notes)
        try:
            self._manager.save(step, args=ocp.args.Composite(**items))
        except (OSError, ValueError) as error:
            raise self._write_error(error) from error

    def restore(
        self, step: int, layouts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The named arrays, sharded as `layouts` say whatever mesh saved them, and the notes."""
        items: dict[str, Any] = {n: ocp.args.StandardRestore(tree) for n, tree in layouts.items()}
        items[_NOTES] = ocp.args.JsonRestore()
        try:
            bundle = self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore raise plain `Exception`s too.
            reason = str(error).strip().partition("\n")[0][:200]
            problem = f"Cannot read {self.folder / str(step)}: {reason}"
            if _PASSING.search(f"{type(error).__name__}: {error}"):
                raise RunError(
                    f"{problem}. The files may well be whole, so try again before you remove it."
                ) from error
            # Hosts may disagree on this, and the others are waiting inside Orbax.
            if jax.process_count() > 1:
                raise RunError(f"{problem}. If it is damaged, remove it to go back.") from error
            raise DamagedCheckpoint(problem) from error
        return {name: jax.block_until_ready(bundle[name]) for name in layouts}, bundle[_NOTES]

    def delete(self, step: int) -> None:
        self._manager.delete(step)

    def wait(self) -> None:
        """Returns once every save so far is on the disk."""
        try:
            self._manager.wait_until_finished()
        except Exception as error:
            raise self._write_error(error) from error

    def close(self) -> None:
        self.wait()
        self._manager.close()

    def _write_error(self, error: Exception) -> RunError:
        reason = str(error).strip().partition("\n")[0][:200]
        return RunError(
            f"Cannot write to {self.folder}: {reason}. Check the free space, then run the same"
            " command to resume from the last complete checkpoint."
        )
