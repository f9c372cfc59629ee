"""The tiny model on small Sokoban levels, with three tries at each.

    mage-jax train --config=sokoban_tiny --workdir=runs/sokoban

It needs two CPU cores and no download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

import mage_jax


def get_config() -> ConfigDict:
    config = mage_jax.get_config("minesweeper_tiny")
    config.steps = config.optimizer.decay_steps = 100
    config.game.name = "sokoban"
    config.game.options = {
        "size": 5,
        "boxes": 1,
        "min_solution": 1,
        "max_solution": 7,
        "moves_per_turn": 1,
    }
    return config
