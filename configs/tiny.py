"""What the tiny model's presets share, and a start for a game of your own.

    mage-jax train --config=tiny --config.game.name=leduc --workdir=runs/leduc

It needs two CPU cores and no download.
"""

from ml_collections import ConfigDict

from mage_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 200
    config.model.tiny.heads = 2
    config.rollout.memory = "history"
    # Where a game lists no actions, an untrained model rambles to the limit on every turn.
    config.rollout.response_tokens = 32

    config.optimizer.final_rate_share = 0.1
    config.optimizer.decay_steps = 200
    config.loss.entropy_weight = 1.5
    config.loss.final_entropy_share = 0.2

    config.learner.minibatch_turns = 512
    config.learner.rows_per_device = 4
    config.sampler.prefill_tokens = 128

    config.checkpoint.every = 50
    config.transcripts.every = 50
    return config
