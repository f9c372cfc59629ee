"""The tiny model on Kuhn poker, against the paper's scripts and its own past selves.

    mage-jax train --config=kuhn_league --workdir=runs/kuhn_league
    mage-jax league --workdir=runs/kuhn_league

It needs two CPU cores and no download.
"""

from ml_collections import ConfigDict

import mage_jax
from mage_jax.games import kuhn


def get_config() -> ConfigDict:
    config = mage_jax.get_config("kuhn_tiny")
    config.population.opponents = (*kuhn.PAPER_POOL, "snapshots=0.5", "mirror=0.5")
    config.population.snapshot_every = 10
    config.population.capacity = 8
    config.population.active_snapshots = 2
    config.population.matchmaking = "prioritised"
    return config
