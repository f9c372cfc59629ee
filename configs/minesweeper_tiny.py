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
    config = mage_jax.get_config("tiny")
    config.steps = config.optimizer.decay_steps = 250
    config.game.name = "minesweeper"
    config.game.options = {"size": 4, "mines": 3, "max_turns": 12}

    config.rollout.redeal = False
    config.credit.objective = "cumulative"
    config.loss.entropy_weight = 0.5

    config.eval.tasks = 512
    config.eval.memory_control = False

    if variant == "single":
        config.rollout.episodes = 1
        config.rollout.groups *= 3
        config.rollout.memory = "none"
        config.eval.episodes = 3
        config.eval.temperature = 1.0
    return config
