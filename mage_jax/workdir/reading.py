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
    """The trained weights after `step`, from a checkpoint or else a snapshot.

    Without a step they come from the newest whole checkpoint. A snapshot has no population.
    """
    checkpoints = _steps(workdir.checkpoints)
    if step is not None and step not in checkpoints:
        if step not in (snapshots := _steps(workdir.population)):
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
    if step not in _steps(workdir.population):
        raise UserError(f"The snapshot {workdir.population / str(step)} is missing.")
    try:
        return _restore(workdir.population, step, layout)[0]
    except DamagedCheckpoint as error:
        raise UserError(f"A snapshot is damaged. {error}.") from error


def _steps(folder: epath.Path) -> list[int]:
    if not folder.exists():
        return []
    with contextlib.closing(CheckpointStore(folder, read_only=True)) as store:
        return store.steps()


def _restore(folder: epath.Path, step: int, layout: Any) -> tuple[Any, dict[str, Any]]:
    with contextlib.closing(CheckpointStore(folder, read_only=True)) as store:
        arrays, notes = store.restore(step, {"trained": layout})
    return arrays["trained"], notes
