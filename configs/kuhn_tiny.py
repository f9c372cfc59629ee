"""The whole method on Kuhn poker, with the tiny model. The default.

    mage-jax train --config=kuhn_tiny --workdir=runs/kuhn_tiny

It needs two CPU cores and no download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

from mage_jax import default_config
from mage_jax.games import kuhn


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 450
    config.model.tiny.heads = 2
    config.game.name = "kuhn"
    config.population.opponents = kuhn.PAPER_POOL

    config.rollout.groups = 32
    config.rollout.group_size = 8
    config.rollout.prompt_tokens = 60
    config.rollout.response_tokens = 4
    config.rollout.note_tokens = 2

    config.optimizer.learning_rate = 1e-3
    config.optimizer.final_rate_share = 0.1
    config.optimizer.decay_steps = 300
    config.loss.entropy_weight = 1.5
    config.loss.final_entropy_share = 0.2

    config.learner.minibatch_turns = 0
    config.learner.row_tokens = 128
    config.learner.rows_per_device = 4
    config.sampler.rows = 256
    config.sampler.prefill_tokens = 128
    config.sampler.round_tokens = 2

    config.eval.opponents = ("equilibrium",)
    config.eval.tasks = 2048
    config.checkpoint.every = 50
    config.transcripts.every = 50
    return config
