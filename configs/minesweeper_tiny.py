"""The tiny model on small MineSweeper boards, with three tries at each.

    mage-jax train --config=minesweeper_tiny --workdir=runs/minesweeper

It needs two CPU cores and no download; docs/results.md has the scores. `minesweeper_tiny:single`
is the control: as many episodes, each by itself, and three independent tries in evaluation.
"""

from ml_collections import ConfigDict

import mage_jax
from mage_jax.errors import unknown


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "single"):
        raise unknown("variant", variant, ["single"])
    config = mage_jax.default_config()
    config.steps = 250
    config.model.tiny.heads = 2
    config.game.name = "minesweeper"
    config.game.options = {"size": 4, "mines": 3, "max_turns": 12}

    config.rollout.groups = 16
    config.rollout.group_size = 8
    config.rollout.memory = "history"
    config.rollout.redeal = False
    config.rollout.prompt_tokens = 92
    config.rollout.response_tokens = 4
    config.credit.objective = "cumulative"

    config.optimizer.learning_rate = 2e-3
    config.optimizer.final_rate_share = 0.1
    config.optimizer.decay_steps = 250
    config.loss.entropy_weight = 0.5
    config.loss.final_entropy_share = 0.2

    config.learner.minibatch_turns = 512
    config.learner.row_tokens = 128
    config.learner.rows_per_device = 4
    config.sampler.prefill_tokens = 128

    config.eval.tasks = 512
    config.eval.memory_control = False
    config.checkpoint.every = 50
    config.transcripts.every = 50

    if variant == "single":
        config.rollout.episodes = 1
        config.rollout.groups *= 3
        config.rollout.memory = "none"
        config.eval.episodes = 3
        config.eval.temperature = 1.0
    return config
