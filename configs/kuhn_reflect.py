"""Kuhn poker in free text, where a note in English is all that the agent remembers.

    mage-jax train --config=kuhn_reflect --workdir=runs/kuhn_reflect

SmolLM2-135M-Instruct first learns the format from random play, with notes that say what the
opponent did. Reinforcement learning then has to find out what to do about it. It downloads 270 MB.

`kuhn_reflect:tiny` is the tiny model, whose warm start writes four sorts of note equally often.
Only one sort is of any use, so it shows whether training improves the notes themselves.

Both run on two CPU cores; docs/results.md has the scores.
"""

from ml_collections import ConfigDict

import mage_jax
from mage_jax.errors import unknown


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "tiny"):
        raise unknown("variant", variant, ["tiny"])
    config = _tiny() if variant else _smol()
    config.rollout.update(episodes=2, memory="reflection", constrained=False, guided=True)
    config.credit.per_episode_baselines = True
    config.eval.opponents = ()

    # The warm start teaches the tags, so the prompts need not spend tokens on explaining them.
    config.prompts.update(system="You play cards.", action="", reflection="Write a note.")
    if variant:
        config.prompts.update(system="", heading="")
    return config


def _smol() -> ConfigDict:
    config = mage_jax.get_config("kuhn_smol")
    # `eval.every` has the model scored after its warm start too.
    config.steps = config.eval.every = 65
    config.warm_start.update(steps=8, batch=256, learning_rate=1e-3, notes=("opponent",))
    # The model's work depends on the distinct prompts alone, so many deals cost little. It takes
    # many to see that a bluff with the Jack pays after some notes and not after others.
    config.rollout.update(groups=1536, group_size=4)
    # A low temperature keeps stray words rare, and each of those is a branch that costs tokens.
    config.rollout.update(response_tokens=24, temperature=0.6)
    # Adam's first steps are its largest, and at the full rate they break the notes' format.
    config.optimizer.update(
        learning_rate=3e-4, warmup_steps=5, decay_steps=60, final_rate_share=0.55
    )
    # The model soon folds the Queen as surely as the Jack. An entropy bonus fades at such a
    # certainty, whereas the KL to the warm start's random play keeps the call being tried.
    config.loss.update(kl_weight=0.65, entropy_weight=0.5, text_entropy_share=0.0)
    config.learner.row_tokens = 352  # One row is a mini-batch.
    config.sampler.rows = 256
    config.checkpoint.every = 5
    return config


def _tiny() -> ConfigDict:
    config = mage_jax.get_config("kuhn_history")
    config.steps = config.eval.every = 900
    config.warm_start.update(steps=700, batch=64, learning_rate=3e-3)
    config.rollout.update(groups=128, group_size=4, response_tokens=10)
    config.rollout.length_penalty = 2.0
    # A note has no episode signal, so for it the episode advantage is only noise.
    config.credit.step_weight = 16.0
    # An entropy bonus would turn notes into random words. The KL keeps them in form, and keeps
    # every sort in use until the agent has learned to read one.
    config.loss.update(entropy_weight=8.0, final_entropy_share=0.4, text_entropy_share=0.0)
    config.loss.kl_weight = 0.15
    # At a higher rate, the model forgets how to describe a hand before that has begun to pay.
    config.optimizer.update(
        learning_rate=3.5e-4, warmup_steps=10, decay_steps=600, final_rate_share=0.7
    )
    config.checkpoint.every = config.transcripts.every = 100
    config.transcripts.groups = config.rollout.groups
    return config
