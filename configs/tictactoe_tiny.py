"""The tiny model on tic-tac-toe, against the paper's pool.

    mage-jax train --config=tictactoe_tiny --workdir=runs/tictactoe_tiny

It needs two CPU cores and no download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

import mage_jax
from mage_jax.games import tictactoe


def get_config() -> ConfigDict:
    config = mage_jax.get_config("tiny")
    config.game.name = "tictactoe"
    config.population.opponents = tictactoe.PAPER_POOL
    config.eval.tasks = 256
    return config
