"""Saves the last whole step of a run that is cut short, and finds the checkpoint to go on from."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from mage_jax.devices import hosts
from mage_jax.errors import Diverged, Stopped, UserError
from mage_jax.learning import update
from mage_jax.learning.learner import Learner
from mage_jax.population.pool import Population
from mage_jax.workdir import logs
from mage_jax.workdir.checkpoints import CheckpointStore, DamagedCheckpoint
from mage_jax.workdir.layout import Workdir

_LOG = logging.getLogger(__name__)


@contextlib.contextmanager
def saving_if_cut_short(
    learner: Learner, store: CheckpointStore, save: Callable[[], None], naming: str = "step %d"
) -> Iterator[None]:
    """If the block raises, calls `save`, which writes the last whole step to `store`."""
    try:
        yield
    except Stopped:
        save()
        store.wait()
        _say_where(store, naming)
        raise
    except (Exception, SystemExit) as error:  # A second Ctrl-C is neither, and does not wait.
        # A save takes all hosts, and weights that are worth more than the last checkpoint's.
        if hosts.is_shared(error) and not learner.updating and not isinstance(error, Diverged):
            try:
                save()
                store.wait()
            except Exception as failure:
                if str(failure) != str(error):
                    _LOG.warning("The last step could not be saved. %s", failure)
            else:
                if store.steps():
                    _say_where(store, naming)
        raise


def restore_newest(
    checkpoints: CheckpointStore, layout: update.TrainState, naming: str = "step %d"
) -> tuple[int, update.TrainState | None, dict[str, Any]]:
    """The step, state and notes of the newest checkpoint that can be read.

    Damaged ones go only once an older one has loaded.
    """
    damaged: dict[int, DamagedCheckpoint] = {}
    for step in reversed(checkpoints.steps()):
        try:
            arrays, notes = checkpoints.restore(step, stored_arrays(layout))
        except DamagedCheckpoint as error:
            damaged[step] = error
            continue
        for later, problem in damaged.items():
            _LOG.warning("%s. Going back to step %d.", problem, step)
            checkpoints.delete(later)
        _LOG.info("Resuming after %s.", naming % step)
        return step, _state_from(arrays, layout), notes
    if damaged:
        raise UserError(
            f"{next(iter(damaged.values()))}. No older checkpoint is whole; to start again from"
            " step 1, choose a new --workdir."
        )
    return 0, None, {}


def check_restart(workdir: Workdir) -> None:
    """Raises unless a run without a checkpoint may start again from step 1.

    A kill can cost the steps up to the second checkpoint. If more are recorded, the checkpoints
    were removed, and starting again would erase all that is left of the run.
    """
    if not (recorded := len(logs.read_rows(workdir.metrics))):
        return
    if recorded > 2 * workdir.read_settings().checkpoint.every:
        raise UserError(
            f"{workdir.root} records {recorded} steps, but has no checkpoint. Put one back to"
            " resume, or choose a new --workdir."
        )
    _LOG.warning("There is no checkpoint, so steps 1 to %d are played again.", recorded)


def rewind_snapshots(snapshots: CheckpointStore, population: Population, step: int) -> None:
    """Deletes the snapshots that are ahead of the checkpoint, which the run will take again."""
    if missing := set(population.steps) - set(snapshots.steps()):
        raise UserError(
            f"The checkpoint names the snapshot {snapshots.folder / str(min(missing))}, which is"
            " missing. Put it back to resume."
        )
    for taken in snapshots.steps():
        if taken >= step and taken not in population.steps:
            snapshots.delete(taken)


def stored_arrays(state: update.TrainState) -> dict[str, Any]:
    """The items of a checkpoint. Adam's state is stored by name, and any other's in order."""
    if optax.tree.get(state.optimizer, "ScaleByAdamState") is None:
        leaves = enumerate(jax.tree.leaves(state.optimizer))
        return {"trained": state.trained, "optimizer": {f"{n:06d}": leaf for n, leaf in leaves}}
    adam = {name: optax.tree.get(state.optimizer, name) for name in ("count", "mu", "nu")}
    return {"trained": state.trained, "adam": adam}


def _say_where(store: CheckpointStore, naming: str) -> None:
    step = max(store.steps(), default=0)
    _LOG.info("Stopped after %s. The same command resumes.", naming % step)


def _state_from(arrays: dict[str, Any], layout: update.TrainState) -> update.TrainState:
    """The inverse of `stored_arrays`. Both items keep the order of the optimiser's own arrays."""
    leaves = jax.tree.leaves(arrays["adam"] if "adam" in arrays else arrays["optimizer"])
    optimizer = jax.tree.unflatten(jax.tree.structure(layout.optimizer), leaves)
    return update.TrainState(arrays["trained"], optimizer)
