"""Reads a run's weights and population, without disturbing the run if it is still going."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from etils import epath

from mage_jax.errors import RunError, UserError
from mage_jax.population.membership import Population
from mage_jax.workdir.checkpoints import CheckpointStore, DamagedCheckpoint
from mage_jax.workdir.layout import Workdir

T = TypeVar("T")
_TRIES = 100


def read_weights(workdir: Workdir, layout: Any, step: int | None = None) -> tuple[Any, Population]:
    """The trained weights after `step`, from a checkpoint, a snapshot or the warm start.

    Without a step they come from the newest whole checkpoint. A snapshot has no population.
    """
    read = functools.partial(_read_weights, workdir, layout, step)
    return _despite_saves(workdir.checkpoints, read)


def _read_weights(workdir: Workdir, layout: Any, step: int | None) -> tuple[Any, Population]:
    checkpoints = saved_steps(workdir.checkpoints)
    if (step == 0 or (step is None and not checkpoints)) and _is_warm(workdir):
        return read_warm_start(workdir, layout), Population()
    if step is not None and step not in checkpoints:
        if step not in (snapshots := saved_steps(workdir.population)):
            raise UserError(
                f"{workdir.root} has no checkpoint or snapshot of step {step}. It has"
                f" {sorted({*checkpoints, *snapshots})}."
            )
        return read_snapshot(workdir, layout, step), Population()
    problem = f"{workdir.root} has no checkpoint yet"
    for each in reversed(checkpoints) if step is None else [step]:
        try:
            trained, notes = _restore(workdir.checkpoints, each, layout)
            return trained, Population.from_json(notes)
        except DamagedCheckpoint as error:
            problem = str(error)
            if step is None and each != checkpoints[0]:
                logging.getLogger(__name__).warning("%s. Trying an older one.", problem)
    raise UserError(f"{problem}.")


def read_snapshot(workdir: Workdir, layout: Any, step: int) -> Any:
    if step not in saved_steps(workdir.population):
        raise UserError(f"The snapshot {workdir.population / str(step)} is missing.")
    try:
        return _restore(workdir.population, step, layout)[0]
    except DamagedCheckpoint as error:
        raise UserError(f"A snapshot is damaged. {error}.") from error


def read_warm_start(workdir: Workdir, layout: Any) -> Any:
    """The trained weights after the warm start, which are those of step 0."""
    try:
        return _restore(workdir.warm_start, workdir.read_settings().warm_start.steps, layout)[0]
    except DamagedCheckpoint as error:
        raise UserError(f"The warm start's checkpoint is damaged. {error}.") from error


def _is_warm(workdir: Workdir) -> bool:
    return workdir.read_settings().warm_start.steps in saved_steps(workdir.warm_start)


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints in `folder` are complete."""

    def listed() -> list[int]:
        if not (names := _names(folder)):
            return []
        with contextlib.closing(CheckpointStore(folder, read_only=True)) as store:
            steps = store.steps()
        if _names(folder) != names:  # It may have missed both the old checkpoint and the new.
            raise RunError(f"{folder} changed while it was listed.")
        return steps

    return _despite_saves(folder, listed)


def _despite_saves(folder: epath.Path, read: Callable[[], T]) -> T:
    """The result of `read`, which is tried again if it fails while a run saves into `folder`."""
    for _ in range(_TRIES):
        names = _names(folder)
        try:
            return read()
        except Exception:  # Orbax raises many kinds when a checkpoint goes from under it.
            if _names(folder) == names:
                raise
    raise RunError(
        f"The run replaces the checkpoints in {folder} faster than they can be read. Stop it, or"
        " resume it with a higher checkpoint.keep or checkpoint.every."
    )


def _names(folder: epath.Path) -> set[str]:
    return {path.name for path in folder.iterdir()} if folder.exists() else set()


def _restore(folder: epath.Path, step: int, layout: Any) -> tuple[Any, dict[str, Any]]:
    with contextlib.closing(CheckpointStore(folder, read_only=True)) as store:
        arrays, notes = store.restore(step, {"trained": layout})
    return arrays["trained"], notes
