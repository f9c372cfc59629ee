"""The tiny model learns to keep a notepad about a café's guest.

    mage-jax train --config=cafe_tiny --workdir=runs/cafe_tiny

Its warm start writes down the latest wish alone, which can never score above 5/8. Only reward can
teach it to keep an older one too. It needs two CPU cores and no download; docs/memory.md has the
scores.
"""

from ml_collections import ConfigDict

import mage_jax


def get_config() -> ConfigDict:
    config = mage_jax.get_config("tiny")
    config.game.name = "cafe"
    config.rollout.update(memory="notepad", note_tokens=3)
    config.prompts.update(rules="{rules}", heading="", reflection="Write your note.")
    config.credit.update(objective="cumulative", per_episode_baselines=True, step_weight=8.0)
    config.eval.tasks = 1024
    return config
