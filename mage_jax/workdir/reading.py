"""Reads a run's weights and population, without disturbing the run if it is still going."""

import contextlib
import logging
from typing import Any

from etils import epath

from mage_jax.errors import UserError
from mage_jax.population.membership import Population
from mage_jax.workdir.checkpoints import CheckpointStore, DamagedCheckpoint
from mage_jax.workdir.layout import Workdir


def read_weights(workdir: Workdir, layout: Any, step: int | None = None) -> tuple[Any, Population]:
    """The trained weights after `step`, from a checkpoint, a snapshot or the warm start.

    Without a step they come from the newest whole checkpoint. A snapshot has no population.
    """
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
    if not folder.exists():
        return []
    with contextlib.closing(CheckpointStore(folder, read_only=True)) as store:
        return store.steps()


def _restore(folder: epath.Path, step: int, layout: Any) -> tuple[Any, dict[str, Any]]:
    with contextlib.closing(CheckpointStore(folder, read_only=True)) as store:
        arrays, notes = store.restore(step, {"trained": layout})
    return arrays["trained"], notes
