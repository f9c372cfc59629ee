"""The tiny model on Kuhn poker, against the paper's scripts and its own past selves.

    mage-jax train --config=kuhn_league --workdir=runs/kuhn_league
    mage-jax league --workdir=runs/kuhn_league

It needs two CPU cores and no download; docs/results.md has the scores. `kuhn_league:scripts` is the
control, which trains as long against the scripts alone.
"""

from ml_collections import ConfigDict

import mage_jax
from mage_jax.errors import unknown
from mage_jax.games import kuhn


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "scripts"):
        raise unknown("variant", variant, ["scripts"])
    config = mage_jax.get_config("kuhn_history")
    config.steps = 400
    config.rollout.groups = 64
    # Self-play circles the equilibrium unless the entropy bonus stays high as the rate falls.
    config.optimizer.final_rate_share = 0.05
    config.optimizer.decay_steps = 350
    config.loss.final_entropy_share = 0.4

    if variant != "scripts":
        config.population.opponents = (*kuhn.PAPER_POOL, "snapshots=0.2", "mirror=0.6")
        config.population.snapshot_every = 10
        config.population.capacity = 8
        config.population.active_snapshots = 2
        config.population.matchmaking = "prioritised"
    return config
