"""SmolLM2-135M-Instruct on Kuhn poker, with LoRA and through its chat template.

    mage-jax train --config=kuhn_smol --workdir=runs/kuhn_smol

It downloads 270 MB and runs on two CPU cores; docs/results.md has the scores. `kuhn_smol:free_text`
is a short trial of free text, with tagged actions and reflections.
"""

from ml_collections import ConfigDict

from mage_jax import default_config
from mage_jax.errors import unknown
from mage_jax.games import kuhn


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "free_text"):
        raise unknown("variant", variant, ["free_text"])
    config = default_config()
    config.steps = 45
    config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.model.lora_rank = 8
    config.game.name = "kuhn"
    config.population.opponents = kuhn.PAPER_POOL

    config.rollout.groups = 512
    config.rollout.group_size = 8
    config.rollout.episodes = 2
    config.rollout.memory = "history"
    config.credit.per_episode_baselines = True

    config.optimizer.learning_rate = 7e-4
    config.optimizer.final_rate_share = 0.3
    config.optimizer.decay_steps = 45
    config.loss.clip = 0.4
    config.loss.entropy_weight = 1.5
    config.loss.final_entropy_share = 0.3

    config.learner.update(minibatch_rows=1, row_tokens=512)  # The size of a mini-batch.

    config.eval.opponents = ("equilibrium",)
    config.eval.tasks = 2048

    if variant == "free_text":
        config.steps = 3
        config.rollout.constrained = False
        config.rollout.memory = "both"
        config.rollout.groups = 1
        config.rollout.group_size = 4
        config.rollout.response_tokens = 16
        config.rollout.length_penalty = 0.5
        config.loss.entropy_weight = 0.001
        config.optimizer.learning_rate = 1e-4
        config.sampler.rows = 8
        config.learner.minibatch_rows = 0
        config.eval.opponents = ()
        config.eval.tasks = 2
        config.eval.memory_control = False
    return config
