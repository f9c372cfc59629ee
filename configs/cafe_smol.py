"""SmolLM2-135M-Instruct learns, from reward alone, to keep a notepad about a café's guest.

    mage-jax train --config=cafe_smol --workdir=runs/cafe_smol
    mage-jax eval --workdir=runs/cafe_smol --crossed

It downloads 270 MB and runs on two CPU cores; docs/memory.md has the scores.
"""

from ml_collections import ConfigDict

from mage_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 50
    config.model.update(source="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8)
    config.game.name = "cafe"

    config.rollout.update(memory="notepad", note_tokens=16, groups=12, group_size=6)
    config.rollout.length_penalty = 2.0  # Or a note says the same again until it is cut off.
    # A low temperature keeps stray words rare, and each of those is a branch that costs tokens.
    config.rollout.temperature = 0.6
    # All that follows a note is computed anew for each note, so it is kept short.
    config.prompts.update(system="You take short notes.", rules="", heading="")
    config.prompts.reflection = "List all that the guest wanted."

    config.credit.update(objective="cumulative", episode_discount=0.6, per_episode_baselines=True)
    # A note has no episode signal, so for it the episode advantage is only noise.
    config.credit.step_weight = 8.0
    config.loss.update(entropy_weight=0.0)
    config.optimizer.update(
        learning_rate=5e-4, warmup_steps=2, decay_steps=48, final_rate_share=0.2
    )
    config.learner.update(minibatch_rows=2, row_tokens=512, logit_chunk=128)

    config.eval.tasks = 2048
    config.checkpoint.every = config.transcripts.every = 5
    return config
