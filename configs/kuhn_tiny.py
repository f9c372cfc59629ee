"""The whole method on Kuhn poker, with the tiny model. The default.

    mage-jax train --config=kuhn_tiny --workdir=runs/kuhn_tiny

It needs two CPU cores and no download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

import mage_jax


def get_config() -> ConfigDict:
    config = mage_jax.get_config("kuhn_history")
    config.rollout.update(memory="both", groups=44, group_size=4)
    config.optimizer.update(learning_rate=1.7e-3, decay_steps=450, final_rate_share=0.03)
    config.loss.update(entropy_weight=2.5, final_entropy_share=0.25)
    # Beside the history a note has nothing to add, and a random one makes every later prompt
    # distinct. A penalty on their entropy has notes repeat, so that prompts share their prefixes.
    config.loss.text_entropy_share = -1.0

    config.learner.update(minibatch_turns=400, rows_per_device=2, logit_chunk=32)
    config.sampler.rows = 96
    config.checkpoint.every = 150
    return config
