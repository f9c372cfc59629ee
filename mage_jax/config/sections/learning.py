"""The config's sections about credit, the loss, the optimiser and the warm start."""

import dataclasses

from mage_jax.config.sections.declaring import setting

SCRIPTED = "scripted"


@dataclasses.dataclass(frozen=True)
class CreditSettings:
    objective: str = setting(
        "differential",
        "Reward the improvement on the last episode (MAGE), or the reward itself (LaMer).",
        one_of=("differential", "cumulative"),
    )
    step_discount: float = setting(0.95, "Discount between turns.", least=0, most=1)
    episode_discount: float = setting(0.6, "Discount between episodes.", least=0, most=1)
    step_weight: float = setting(1.0, "Weight of the anchor-based advantage; GRPO has 0.", least=0)
    by_std: bool = setting(False, "Divide each advantage by its set's standard deviation.")
    per_episode_baselines: bool = setting(False, "Keep the baselines of episodes apart.")
    one_score_per_episode: bool = setting(
        False, "Count each episode once in the episode baseline, not once a turn (GRPO)."
    )
    scale_by_opponent: bool = setting(
        False, "Divide each opponent's advantages by their spread over the step."
    )
    function: str = setting(
        "", "A function that gives the advantages: `file.py:name` or `module:name`."
    )
    redraws: int = setting(
        0,
        "Dynamic sampling: how often a group whose advantages are all 0 may be replaced.",
        least=0,
        most=100,
    )


@dataclasses.dataclass(frozen=True)
class LossSettings:
    name: str = setting(
        "ppo", "`ppo`, `gspo`, `cispo`, or a function: `file.py:name` or `module:name`."
    )
    clip: float = setting(0.2, "The ratio is clipped from 1 less this.", above=0)
    clip_high: float = setting(0.0, "And up to 1 plus this; 0 is the same as `clip`.", least=0)
    average: str = setting(
        "auto",
        "The mean is over tokens, over turns, or over turns that count as `rollout.response_tokens`"
        " long. `auto` is `turn` for GSPO, else `token`.",
        one_of=("auto", "token", "turn", "constant"),
    )
    sampler_weight_cap: float = setting(
        0.0,
        "If set, tokens are weighted by learner over sampler probability, up to this. It implies"
        " `recompute_logprobs`.",
        least=0,
    )
    dual_clip: float = setting(3.0, "PPO's largest ratio under a negative advantage.", above=1)
    entropy_weight: float = setting(0.001, "Weight of the entropy bonus.", least=0)
    final_entropy_share: float = setting(
        1.0, "Share of that weight left after `optimizer.decay_steps`.", least=0
    )
    text_entropy_share: float = setting(
        1.0,
        "Share of the entropy bonus that free text and notes get; choices get all of it. Below 0"
        " it is a penalty, which makes them repeat.",
        least=-1,
    )
    kl_weight: float = setting(0.0, "Weight of the KL to the starting model.", least=0)
    on_reflections: bool = setting(True, "Train on reflections too; off is an ablation.")
    recompute_logprobs: bool = setting(
        False, "Take old log-probabilities from the learner rather than the sampler."
    )

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.clip, 1 + (self.clip_high or self.clip)

    @property
    def mean_over(self) -> str:
        automatic = "turn" if self.name == "gspo" else "token"
        return automatic if self.average == "auto" else self.average


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    name: str = setting(
        "adamw",
        "The [optimiser](losses.md#optimisers-and-schedules); `sgd` has momentum 0.9.",
        one_of=("adamw", "adafactor", "lion", "muon", "sgd"),
    )
    learning_rate: float = setting(1e-6, "The learning rate at its peak.", least=0, most=100)
    warmup_steps: int = setting(
        0, "Steps over which it first rises linearly.", least=0, most=10**12
    )
    schedule: str = setting("linear", "How it then falls.", one_of=("linear", "cosine"))
    final_rate_share: float = setting(
        1.0, "Share of it left after `decay_steps`.", least=0, most=1000
    )
    decay_steps: int = setting(
        0,
        "Steps over which the rate, after its warm-up, and the entropy weight fall; 0 is never.",
        least=0,
        most=10**12,
    )
    weight_decay: float = setting(0.01, "Decoupled weight decay.", least=0, most=1000)
    max_gradient_norm: float = setting(1.0, "The gradient is clipped to this norm.", above=0)


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    steps: int = setting(0, "Supervised steps before step 1; 0 takes none.", least=0, most=10**9)
    source: str = setting(
        SCRIPTED,
        "`scripted` for random play with the game's notes, a JSONL file of chat messages, or a work"
        " directory whose transcripts to use.",
    )
    notes: tuple[str, ...] = setting(
        (), "The sorts of note that scripted play writes, equally often; by default all the game's."
    )
    batch: int = setting(64, "Meta-episodes, or lines of the file, in a step.", least=1, most=65536)
    learning_rate: float = setting(
        1e-5, "Its first learning rate, which falls linearly.", above=0, most=100
    )
