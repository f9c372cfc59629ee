"""Kuhn poker in which the agent's only memory is a one-word note that it writes itself.

    mage-jax train --config=kuhn_notes --workdir=runs/kuhn_notes

The words mean nothing at first, so the agent has to invent a code. It needs two CPU cores and no
download; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

import mage_jax


def get_config() -> ConfigDict:
    config = mage_jax.get_config("kuhn_history")
    config.steps = 1100
    config.rollout.groups = 64
    config.rollout.episodes = 2
    config.rollout.memory = "reflection"
    config.rollout.note_tokens = 1
    config.rollout.note_words = ("red", "green", "blue", "white", "black", "pink", "grey", "gold")

    # No note pays until it is read, and none is read until it says something. Sharp logits and
    # little entropy bonus let notes depend on the episode by chance, which training then builds on.
    config.rollout.temperature = 0.1
    config.loss.text_entropy_share = 0.05
    # A note has no episode signal, so for it the episode advantage is only noise.
    config.credit.step_weight = 4.0
    config.credit.per_episode_baselines = True

    config.optimizer.learning_rate = 5e-4
    config.optimizer.final_rate_share = 0.3
    config.optimizer.decay_steps = 1000
    config.loss.entropy_weight = 3.7
    config.loss.final_entropy_share = 0.4
    return config
