"""The whole method on Kuhn poker, with the tiny model. The default.

    mage-jax train --config=kuhn_tiny --workdir=runs/kuhn_tiny

It needs two CPU cores and no download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

import mage_jax
from mage_jax.games import kuhn


def get_config() -> ConfigDict:
    config = mage_jax.get_config("tiny")
    config.steps = 450
    config.game.name = "kuhn"
    config.population.opponents = kuhn.PAPER_POOL

    config.rollout.groups = 32
    config.rollout.memory = "both"
    config.optimizer.learning_rate = 1e-3
    config.optimizer.decay_steps = 300

    config.learner.minibatch_turns = 0
    config.sampler.rows = 256
    config.sampler.round_tokens = 2

    config.eval.opponents = ("equilibrium",)
    config.eval.tasks = 2048
    return config
