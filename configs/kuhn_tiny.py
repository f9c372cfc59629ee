"""The tiny model learns to adapt on Kuhn poker, from its history of earlier hands. The default.

    mage-jax train --config=kuhn_tiny --workdir=runs/kuhn_tiny

It needs two CPU cores and no download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

import mage_jax


def get_config() -> ConfigDict:
    config = mage_jax.get_config("kuhn_history")
    # Twenty groups divide evenly among the opponents and seats, as stratified deals need.
    config.rollout.update(groups=20, group_size=3, stratified=True)
    config.optimizer.update(name="muon", learning_rate=3e-3)
    config.optimizer.update(decay_steps=450, final_rate_share=0.03)
    config.loss.update(entropy_weight=4.0, final_entropy_share=0.25)

    config.learner.update(rows_per_device=3, logit_chunk=32)
    config.sampler.update(rows=40, prefill_tokens=64)
    config.checkpoint.every = 150
    return config
