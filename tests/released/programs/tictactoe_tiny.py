"""The tiny model on tic-tac-toe, against the paper's pool.

    mage-jax train --config=tictactoe_tiny --workdir=runs/tictactoe_tiny

It needs two CPU cores and no download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

from mage_jax import default_config
from mage_jax.games import tictactoe


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 200
    config.model.tiny.heads = 2
    config.game.name = "tictactoe"
    config.population.opponents = tictactoe.PAPER_POOL

    config.rollout.groups = 16
    config.rollout.group_size = 8
    config.rollout.memory = "history"
    config.rollout.prompt_tokens = 60
    config.rollout.response_tokens = 4

    config.optimizer.learning_rate = 2e-3
    config.optimizer.final_rate_share = 0.1
    config.optimizer.decay_steps = 200
    config.loss.entropy_weight = 1.5
    config.loss.final_entropy_share = 0.2

    config.learner.minibatch_turns = 512
    config.learner.row_tokens = 128
    config.learner.rows_per_device = 4
    config.sampler.prefill_tokens = 128

    config.eval.tasks = 256
    config.checkpoint.every = 50
    config.transcripts.every = 50
    return config
