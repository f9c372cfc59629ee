"""The training loop."""

import logging
import os

from ml_collections import ConfigDict

from mage_jax import seeds
from mage_jax.credit.advantages import assign_credit
from mage_jax.devices import hosts
from mage_jax.devices.startup import caching_programs
from mage_jax.evaluation.results import Evaluation
from mage_jax.learning.minibatches import make_examples, minibatches
from mage_jax.learning.packing import Example
from mage_jax.learning.update import rates_at
from mage_jax.population.matchmaking import training_matchups
from mage_jax.population.pool import parse_pool
from mage_jax.rollout.contestants import AGENT
from mage_jax.rollout.records import MetaEpisode
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.session.opening import open_session
from mage_jax.session.run import TrainingRun, open_run
from mage_jax.session.scoring import score_agent
from mage_jax.tracking import metrics

_LOG = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | os.PathLike) -> Evaluation:
    """Trains until `config.steps`, from where `workdir` left off, and scores the result.

    Args:
      config: From `get_config` or `default_config`.
      workdir: The run's folder or `gs://` URL. It is made if it is missing.
    """
    session = open_session(config, workdir, "train")
    settings = session.settings
    with open_run(session) as run:
        while run.step < settings.steps:
            # Evaluating before a step, not after the last one, lets a resume make up for it.
            every = settings.eval.every
            if every and run.step % every == 0 and run.step not in run.logger.evaluated_steps:
                _evaluate(run)
            with run.logger.profiling(run.step + 1):
                take_step(run)
            if run.step % settings.checkpoint.every == 0 or run.step == settings.steps:
                run.save()
        return _evaluate(run)


def take_step(run: TrainingRun) -> tuple[list[MetaEpisode], list[list[Example]]]:
    """Plays, learns and logs. Returns what was played, and the mini-batches made of it."""
    settings, step, timed = run.session.settings, run.step + 1, metrics.Stopwatch()
    with timed("rollout"):
        run.take_snapshot()
        pool = run.population.fill(parse_pool(settings.population.opponents))
        matchups = training_matchups(settings, pool, run.session.game.seats, step)
        policies = run.session.policies.load([AGENT, *pool], run.learner.state.trained)
        played = run.runner.play(matchups, policies, SamplingOptions(settings.rollout.temperature))
        del policies
    with timed("credit"):
        credits = assign_credit(played, settings.credit)
        order = seeds.derive(settings.seed, "minibatches", step)
        examples = make_examples(played, credits, settings.loss.on_reflections, order)
        batches = minibatches(examples, settings.learner, run.learner.rows.tokens, order)
    with timed("update"), caching_programs():
        row = run.learner.learn(batches, rates_at(step, settings))
    with timed("logging"):
        run.check_lock()
        run.logger.write_transcripts(step, played, credits)
        row |= metrics.play_metrics(played, credits)
        row |= metrics.sampler_metrics(hosts.all_gather(run.runner.usage))
    row |= timed.read() | {"time/game_host": run.runner.workers.seconds_waited}
    run.logger.write_metrics(step, row | metrics.speed_metrics(row, run.learner.spec))
    run.step, run.population = step, run.population.record(played)
    return played, batches


def _evaluate(run: TrainingRun) -> Evaluation:
    absent = run.population.lacks(parse_pool(run.session.settings.eval.opponents))
    for each in absent:
        _LOG.warning("'%s' is not in the population, so this evaluation leaves it out.", each.name)
    trained = run.learner.state.trained
    evaluation = score_agent(run.session, run.runner, trained, absent=absent)
    run.logger.write_evaluation(run.step, evaluation)
    return evaluation
