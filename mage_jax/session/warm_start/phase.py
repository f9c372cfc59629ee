"""Takes the supervised steps, from wherever an earlier attempt left off."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

from mage_jax import seeds
from mage_jax.config.sections.learning import LossSettings
from mage_jax.devices import hosts
from mage_jax.learning import loss, update
from mage_jax.learning.learner import Learner
from mage_jax.learning.minibatches import minibatches
from mage_jax.learning.optimizers import Rates
from mage_jax.population.membership import Population
from mage_jax.session import resuming
from mage_jax.session.opening import Session
from mage_jax.session.runner import RolloutRunner
from mage_jax.session.saving import saving_if_cut_short
from mage_jax.session.warm_start.sources import Source
from mage_jax.workdir import logs, storage
from mage_jax.workdir.checkpoints import CheckpointStore

_LOG = logging.getLogger(__name__)
_NAMING = "step %d of the warm start"


def warm_start(
    session: Session, runner: RolloutRunner, source: Source, check_lock: Callable[[], None]
) -> None:
    """Trains until the work directory holds the checkpoint of the warm start's last step."""
    settings, workdir = session.settings, session.workdir
    assert workdir
    steps = settings.warm_start.steps
    with contextlib.closing(CheckpointStore(workdir.warm_start, keep=1)) as store:
        step, learner = _resume(session, store)
        if hosts.is_leader():
            logs.rewind(workdir.warm_start_metrics, step)

        def save() -> None:
            check_lock()
            store.wait()
            if step and step not in store.steps():
                store.save(step, resuming.stored_arrays(learner.state), Population().to_json())

        with saving_if_cut_short(learner, store, save, _NAMING):
            while step < steps:
                runner.check_stop()
                row = _take_step(session, runner, source, learner, step + 1)
                step += 1
                with hosts.failing_together(Exception):
                    check_lock()
                    if hosts.is_leader():
                        storage.append(workdir.warm_start_metrics, logs.to_line(row))
                        _LOG.info("warm start %d/%d | loss %.3g", step, steps, row["loss"])
                if step % settings.checkpoint.every == 0 or step == steps:
                    save()


def _resume(session: Session, store: CheckpointStore) -> tuple[int, Learner]:
    optimizer, placement, weights = session.settings.optimizer, session.placement, session.weights
    spec = dataclasses.replace(
        placement.learner, loss=LossSettings(), temperature=1.0, objective=loss.likelihood
    )
    layout = update.state_layout(spec, optimizer)
    step, state, _ = resuming.restore_newest(store, layout, _NAMING)
    state = state or update.initial_state(spec, optimizer, weights.untrained())
    constants = weights.supervised_constants()
    return step, Learner(spec, optimizer, placement.rows, state, constants)


def _take_step(
    session: Session, runner: RolloutRunner, source: Source, learner: Learner, step: int
) -> dict[str, Any]:
    settings, started = session.settings, time.perf_counter()
    order = seeds.derive(settings.seed, "warm start", "minibatches", step)
    batches = minibatches(source(runner, step), settings.learner, learner.rows.tokens, order)
    rate = settings.warm_start.learning_rate * (1 - (step - 1) / settings.warm_start.steps)
    row = learner.learn(batches, Rates(rate, entropy_weight=0.0))
    seconds = time.perf_counter() - started
    return {"step": step, "loss": row["loss"], "grad_norm": row["grad_norm"], "time/step": seconds}
