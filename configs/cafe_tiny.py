"""The tiny model learns to keep a notepad about a café's guest.

    mage-jax train --config=cafe_tiny --workdir=runs/cafe_tiny

Its note has a word for each topic. The warm start teaches it to write the latest wish and to guess
the other, which can never score above 5/8. Only reward can teach it to keep the older wish. It
needs two CPU cores and no download; docs/memory.md has the scores.

`cafe_tiny:switches` is for comparing designs of memory: the guest changes after every four visits,
and all prompts have one budget.
"""

from ml_collections import ConfigDict

import mage_jax
from mage_jax.errors import unknown
from mage_jax.games import cafe


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "switches"):
        raise unknown("variant", variant, ["switches"])
    config = mage_jax.get_config("tiny")
    config.game.name = "cafe"
    config.rollout.update(memory="notepad", note_tokens=2, groups=32, group_size=8)
    drinks, snacks = cafe.MENU["drink"], cafe.MENU["snack"]
    config.rollout.note_words = (
        *(f"{each}. " for each in drinks),
        *(f"{each}." for each in snacks),
    )
    config.prompts.update(rules="", heading="", reflection="Write your note.")
    config.warm_start.update(steps=100, batch=16)

    config.credit.update(objective="cumulative", per_episode_baselines=True)
    # A note has no episode signal, so for it the episode advantage is only noise.
    config.credit.step_weight = 4.0
    # An entropy bonus would scramble the notes before they are read. A KL keeps them.
    config.loss.update(entropy_weight=0.0, kl_weight=0.2)
    config.optimizer.final_rate_share = 0.3
    config.learner.minibatch_turns = 320
    config.eval.tasks = 1024

    if variant == "switches":
        config.population.switch_every = 4
        config.rollout.update(episodes=8, groups=16, group_size=6, prompt_tokens=24)
        config.eval.update(episodes=50, tasks=128, memory_control=False)
    return config
