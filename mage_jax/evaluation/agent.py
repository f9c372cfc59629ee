"""Evaluates a model's weights, or a scripted policy, through the real game hosts."""

from typing import Any

from mage_jax.evaluation.results import Evaluation
from mage_jax.evaluation.scoring import score
from mage_jax.population.pool import parse_pool
from mage_jax.rollout.records import AGENT
from mage_jax.runs.arena import Arena
from mage_jax.runs.experiment import Experiment
from mage_jax.runs.model import Model
from mage_jax.sampling.drawing import Drawing


def evaluate_weights(
    experiment: Experiment, model: Model, arena: Arena, trained: Any
) -> Evaluation:
    settings = experiment.settings
    how = Drawing(settings.eval.temperature, settings.eval.top_k, settings.eval.top_p)
    policies = {AGENT.name: model.policy(trained)}
    held_out = list(parse_pool(settings.eval.opponents)) if settings.eval.opponents else []
    pool = parse_pool(settings.population.opponents)
    return score(
        lambda matchups: arena.play(matchups, policies, how),
        *(settings, experiment.game, AGENT, pool, held_out),
    )
