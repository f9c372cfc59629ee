"""The supervised phase before step 1. A step's examples depend on the seed and the step alone."""

import contextlib
import dataclasses
import functools
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from mage_jax import seeds, tracking
from mage_jax.config.settings import SCRIPTED, LossSettings
from mage_jax.devices import hosts
from mage_jax.errors import UserError
from mage_jax.learning import loss, update
from mage_jax.learning.batches import Example, make_example
from mage_jax.learning.learner import Learner, minibatches
from mage_jax.learning.update import Rates
from mage_jax.population.matchmaking import demonstration_matchups
from mage_jax.population.pool import Population
from mage_jax.rollout.players import scripted_notes
from mage_jax.rollout.rehearsal import rehearse
from mage_jax.session import recovery
from mage_jax.session.conversations import Lesson, read_chat_file, read_transcripts
from mage_jax.session.recovery import saving_if_cut_short
from mage_jax.session.runner import RolloutRunner
from mage_jax.session.session import Session
from mage_jax.tokens.requests import SamplingOptions, given_response
from mage_jax.workdir import logs, storage
from mage_jax.workdir.checkpoints import CheckpointStore
from mage_jax.workdir.layout import Workdir

_LOG = logging.getLogger(__name__)
_NAMING = "step %d of the warm start"
Source = Callable[[RolloutRunner, int], list[Example]]  # Takes the step, from 1.


def warm_start(
    session: Session, runner: RolloutRunner, source: Source, check_lock: Callable[[], None]
) -> None:
    """Trains until the work directory holds the checkpoint of the warm start's last step."""
    settings, workdir = session.settings, session.workdir
    assert workdir
    steps = settings.warm_start.steps
    schedule = tracking.LineSchedule(steps)
    with contextlib.closing(CheckpointStore(workdir.warm_start, keep=1)) as store:
        step, learner = _resume(session, store)
        if hosts.is_leader():
            logs.rewind(workdir.warm_start_metrics, step)

        def save() -> None:
            check_lock()
            store.wait()
            if step and step not in store.steps():
                store.save(step, recovery.stored_arrays(learner.state), Population().to_json())

        with saving_if_cut_short(learner, store, save, _NAMING):
            while step < steps:
                runner.check_stop()
                row = _take_step(session, runner, source, learner, step + 1)
                step += 1
                with hosts.failing_together(Exception):
                    check_lock()
                    if hosts.is_leader():
                        storage.append(workdir.warm_start_metrics, logs.to_line(row))
                        if schedule.is_due(step):
                            _LOG.info("warm start %d/%d | loss %.3g", step, steps, row["loss"])
                if step % settings.checkpoint.every == 0 or step == steps:
                    save()


def _resume(session: Session, store: CheckpointStore) -> tuple[int, Learner]:
    optimizer, placement, weights = session.settings.optimizer, session.placement, session.weights
    spec = dataclasses.replace(
        placement.learner, loss=LossSettings(), temperature=1.0, objective=loss.likelihood
    )
    layout = update.state_layout(spec, optimizer)
    step, state, _ = recovery.restore_newest(store, layout, _NAMING)
    state = state or update.initial_state(spec, optimizer, weights.untrained())
    constants = weights.supervised_constants()
    return step, Learner(spec, optimizer, placement.rows, state, constants)


def _take_step(
    session: Session, runner: RolloutRunner, source: Source, learner: Learner, step: int
) -> dict[str, Any]:
    settings, started = session.settings, time.perf_counter()
    order = seeds.derive(settings.seed, "warm start", "minibatches", step)
    batches = minibatches(source(runner, step), settings.learner, learner.rows, order)
    assert settings.warm_start.learning_rate
    rate = settings.warm_start.learning_rate * (1 - (step - 1) / settings.warm_start.steps)
    row = learner.learn(batches, Rates(rate, entropy_weight=0.0))
    seconds = time.perf_counter() - started
    return {"step": step, "loss": row["loss"], "grad_norm": row["grad_norm"], "time/step": seconds}


def open_source(session: Session) -> Source:
    """The source that the config names. All of it is checked now, before anything is compiled."""
    settings = session.settings
    if settings.warm_start.source == SCRIPTED:
        for last in rehearse(session.game, session.prompter, 1)[-1:]:
            scripted_notes(session.game, last.view, settings.warm_start.notes)
        return functools.partial(_scripted, session)
    path = storage.resolve(settings.warm_start.source)
    lines = read_transcripts(Workdir(path)) if path.is_dir() else read_chat_file(path)
    encoded = [examples for line in lines if (examples := _encode(*line, session))]
    if not encoded:
        raise UserError(f"warm_start.source {path} holds no example to learn from.")
    return lambda runner, step: _next_lines(encoded, settings.warm_start.batch, settings.seed, step)


def _scripted(session: Session, runner: RolloutRunner, step: int) -> list[Example]:
    matchups = demonstration_matchups(session.games, step)
    played = runner.play(matchups, {}, SamplingOptions(1.0))
    turns = (turn for meta in played for turn in meta.turns if not turn.invalid)
    return list(filter(None, (make_example(t.prompt, t.response, 0.0) for t in turns)))


def _encode(where: str, lessons: Sequence[Lesson], session: Session) -> list[Example]:
    """An example for each of the `lessons` of the line that is `where`."""
    limit, examples = session.sizes.longest_row, []
    for conversation, reply in lessons:
        try:
            prompt, tokens = session.codec.encode_example(conversation, reply)
        except UserError as error:
            raise UserError(f"{where} cannot be used. {error}") from error
        example = make_example(prompt, given_response(tokens), 0.0)
        assert example
        if len(example.context) > limit:
            raise UserError(
                f"{where} takes {len(example.context)} tokens, but a packed row holds"
                f" {limit}. Shorten it, or raise any learner.row_tokens."
            )
        examples.append(example)
    return examples


def _next_lines(lines: Sequence[list[Example]], count: int, seed: int, step: int) -> list[Example]:
    """The examples of the step's `count` lines. Each pass over them all has its own order."""

    @functools.cache
    def shuffled(epoch: int) -> list[list[Example]]:
        return random.Random(seeds.derive(seed, "warm start", epoch)).sample(lines, len(lines))

    places = (divmod(index, len(lines)) for index in range((step - 1) * count, step * count))
    return [example for epoch, at in places for example in shuffled(epoch)[at]]
