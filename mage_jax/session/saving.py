"""Saves the last whole step of a run that a signal or a failure cuts short."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from mage_jax.devices import hosts
from mage_jax.errors import Diverged, Stopped
from mage_jax.learning.learner import Learner
from mage_jax.workdir.checkpoints import CheckpointStore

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


def _say_where(store: CheckpointStore, naming: str) -> None:
    step = max(store.steps(), default=0)
    _LOG.info("Stopped after %s. The same command resumes.", naming % step)
