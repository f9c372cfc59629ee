"""Granite 4.0 350M learns to serve each customer as its notepad says, through three tools.

    mage-jax train --config=support_granite --workdir=runs/support

It needs a clone, in which the task is examples/support.py. It downloads 700 MB and runs on two CPU
cores; docs/chat.md has the scores.
"""

from pathlib import Path

from ml_collections import ConfigDict

from mage_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = config.eval.every = 12  # So the untrained model is scored too.
    config.model.update(source="ibm-granite/granite-4.0-350m", lora_rank=8)
    config.game.name = f"{Path(__file__).parents[1]}/examples/support.py:Support"

    config.rollout.update(memory="notepad", episodes=2, groups=4, group_size=4)
    config.rollout.update(response_tokens=32, note_tokens=16, length_penalty=1.0)
    config.prompts.update(heading="", reflection="Note in one sentence what the user prefers.")

    config.credit.update(objective="cumulative", per_episode_baselines=True, step_weight=4.0)
    config.loss.entropy_weight = 0.0
    config.optimizer.update(learning_rate=4e-4, decay_steps=12, final_rate_share=0.5)
    config.learner.update(minibatch_rows=1, row_tokens=1024, logit_chunk=64)
    config.checkpoint.every = config.transcripts.every = 4
    return config
