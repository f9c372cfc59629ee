"""Every config field, with its default, its meaning and its range.

Users edit these as an `ml_collections.ConfigDict`; `config.checking` checks that and freezes it
into `Settings`, which is what the rest of the package reads.
"""

import dataclasses
from typing import Any


def setting(default: Any, doc: str, **limits: Any) -> Any:
    """A documented field. `limits` are any of `least`, `above`, `most` and `one_of`."""
    return dataclasses.field(default_factory=lambda: default, metadata={"doc": doc, **limits})


def part(kind: type) -> Any:
    """A nested section."""
    return dataclasses.field(default_factory=kind)


@dataclasses.dataclass(frozen=True)
class TinySettings:
    layers: int = setting(2, "Layers of the `tiny` model.", least=1, most=128)
    width: int = setting(64, "Its width; the MLP is twice as wide.", least=4, most=16384)
    heads: int = setting(4, "Its attention heads.", least=1, most=128)


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    source: str = setting(
        "tiny",
        "Qwen3, Qwen2 or Llama, as a hub id, folder or `gs://` URL; or `tiny`, a random model.",
    )
    random_weights: bool = setting(
        False, "Keep the source's architecture, but start at random with the tiny tokenizer."
    )
    tiny: TinySettings = part(TinySettings)
    lora_rank: int = setting(0, "Rank of the LoRA adapter; 0 trains every weight.", least=0)
    lora_alpha: float = setting(16.0, "The adapter is scaled by alpha / rank.", above=0)
    thinking: bool = setting(
        True, "`enable_thinking`, for chat templates that have it; off if `rollout.constrained`."
    )
    dtype: str = setting(
        "auto",
        "Type of the arithmetic; `auto` is float32 on a CPU, else bfloat16. Trained weights are"
        " always float32.",
        one_of=("auto", "float32", "bfloat16"),
    )
    attention: str = setting(
        "auto",
        "`auto` picks the accelerator's kernels where the shapes allow; `plain` never does.",
        one_of=("auto", "plain"),
    )


@dataclasses.dataclass(frozen=True)
class GameSettings:
    name: str = setting("kuhn", "A built-in game, `module:Class` or `file.py:Class`.")
    options: dict[str, Any] = setting({}, "Keyword arguments of the game's class.")
    processes: int = setting(1, "Game-worker processes on each host.", least=1, most=256)
    timeout: float = setting(
        600.0, "Seconds that a game worker may stay silent before the run stops.", above=0
    )


@dataclasses.dataclass(frozen=True)
class PopulationSettings:
    opponents: tuple[str, ...] = setting(
        (),
        "Training opponents, each `name` or `name=weight`: a script, `snapshots`, `mirror`,"
        " `run:WORKDIR[@STEP]` or `model:SOURCE`. Empty for a one-seat game.",
    )
    snapshot_every: int = setting(0, "Steps between snapshots; 0 takes none.", least=0)
    capacity: int = setting(16, "Most snapshots in the population.", least=1, most=1024)
    active_snapshots: int = setting(
        4, "Most snapshots that a step plays, and so that are on the devices.", least=1
    )
    matchmaking: str = setting(
        "uniform",
        "How those are drawn; `prioritised` favours the ones that the agent does worst against.",
        one_of=("uniform", "prioritised"),
    )
    mixed_groups: bool = setting(
        False, "Draw an opponent for each member rather than each group (an ablation)."
    )


@dataclasses.dataclass(frozen=True)
class RolloutSettings:
    groups: int = setting(16, "Groups played in a step.", least=1, most=65536)
    group_size: int = setting(8, "Meta-episodes in a group.", least=1, most=4096)
    episodes: int = setting(3, "Episodes in a meta-episode.", least=1, most=100)
    memory: str = setting(
        "both",
        "What later episodes see of earlier ones.",
        one_of=("history", "reflection", "both", "none"),
    )
    redeal: bool = setting(True, "Fresh chance draws in each episode, or the same start again.")
    stop_on_success: bool = setting(False, "End a meta-episode at its first success.")
    constrained: bool = setting(
        True, "Let the model spell only legal actions, rather than write free text with tags."
    )
    temperature: float = setting(1.0, "Sampling temperature in training.", above=0)
    prompt_tokens: int = setting(
        1024, "Longest prompt; the oldest memory is dropped to fit.", least=1, most=2**20
    )
    response_tokens: int = setting(
        256, "Longest free-text response or constrained action.", least=1, most=2**20
    )
    note_tokens: int = setting(2, "Longest constrained reflection.", least=1, most=4096)
    note_words: tuple[str, ...] = setting(
        (), "If set, constrained reflections use only these words, each a single token."
    )
    note_characters: int = setting(2000, "A note is cut to this length.", least=1)
    invalid_penalty: float = setting(0.5, "For a response without a usable tag.", least=0)
    length_penalty: float = setting(
        0.0, "At the response limit; it rises from 0 at half of the limit.", least=0
    )

    @property
    def reflects(self) -> bool:
        return self.memory in ("reflection", "both")

    @property
    def sequence_tokens(self) -> int:
        """The most tokens that a prompt and its response hold together."""
        note = self.note_tokens if self.constrained and self.reflects else 0
        return self.prompt_tokens + max(self.response_tokens, note)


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


@dataclasses.dataclass(frozen=True)
class LossSettings:
    clip: float = setting(0.2, "PPO's clip range.", above=0)
    dual_clip: float = setting(3.0, "Largest ratio under a negative advantage.", above=1)
    entropy_weight: float = setting(0.001, "Weight of the entropy bonus.", least=0)
    final_entropy_share: float = setting(
        1.0, "Share of that weight left after `optimizer.decay_steps`.", least=0
    )
    text_entropy_share: float = setting(
        1.0,
        "Share of the entropy bonus that free text and notes get; choices get all of it.",
        least=0,
    )
    kl_weight: float = setting(0.0, "Weight of the KL to the starting model.", least=0)
    recompute_logprobs: bool = setting(
        False, "Take old log-probabilities from the learner rather than the sampler."
    )


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    learning_rate: float = setting(1e-6, "AdamW's learning rate.", least=0)
    final_rate_share: float = setting(1.0, "Share of it left after `decay_steps`.", least=0)
    decay_steps: int = setting(
        0, "Steps over which the rate and the entropy weight change linearly; 0 is never.", least=0
    )
    weight_decay: float = setting(0.01, "AdamW's weight decay.", least=0)
    max_gradient_norm: float = setting(1.0, "The gradient is clipped to this norm.", above=0)


@dataclasses.dataclass(frozen=True)
class LearnerSettings:
    minibatch_turns: int = setting(
        64, "Most turns in an optimiser step; 0 takes the whole batch.", least=0
    )
    minibatch_rows: int = setting(
        0,
        "If set, replaces `minibatch_turns`: all turns are packed together, and an optimiser step"
        " takes this many rows. Small mini-batches then cost no sharing.",
        least=0,
    )
    row_tokens: int = setting(
        0, "Length of a packed row; 0 is the longest prompt and response.", least=0
    )
    rows_per_device: int = setting(1, "Rows of a micro-batch on each device.", least=1)
    logit_chunk: int = setting(256, "Tokens of a row whose logits exist at once.", least=1)
    remat: bool = setting(False, "Recompute each layer in the backward pass, to save memory.")


@dataclasses.dataclass(frozen=True)
class SamplerSettings:
    rows: int = setting(128, "Most responses that a host decodes at once.", least=1)
    cache_tokens: int = setting(
        0, "Size of a host's KV cache; 0 holds `rows` sequences of full length.", least=0
    )
    prefill_tokens: int = setting(512, "Most prompt tokens computed in one call.", least=1)
    round_tokens: int = setting(
        16, "Most tokens decoded in one call, before finished rows are refilled.", least=1
    )


@dataclasses.dataclass(frozen=True)
class MeshSettings:
    data: int = setting(1, "Copies of the weights, each on its own rows.", least=1)
    fsdp: int = setting(0, "Devices that split weights and rows; 0 takes all the rest.", least=0)
    tensor: int = setting(1, "Devices that split each layer.", least=1)


@dataclasses.dataclass(frozen=True)
class EvalSettings:
    every: int = setting(0, "Steps between evaluations; 0 evaluates only at the end.", least=0)
    opponents: tuple[str, ...] = setting((), "Held-out opponents, scored beside the training pool.")
    episodes: int = setting(0, "Episodes to play; 0 is as in training.", least=0, most=100)
    tasks: int = setting(
        128, "Tasks for each opponent and seat, where they are not enumerated.", least=2, most=10**6
    )
    memory_control: bool = setting(
        True, "Also score the agent with the memory of an unrelated meta-episode."
    )
    temperature: float = setting(0.0, "Sampling temperature; 0 is greedy.", least=0)
    top_k: int = setting(0, "Sample among this many likeliest tokens; 0 is all.", least=0)
    top_p: float = setting(1.0, "Sample within this much probability.", above=0, most=1)


@dataclasses.dataclass(frozen=True)
class CheckpointSettings:
    every: int = setting(10, "Steps between checkpoints; the last step is always saved.", least=1)
    keep: int = setting(2, "How many of the newest checkpoints stay.", least=1)


@dataclasses.dataclass(frozen=True)
class TranscriptSettings:
    every: int = setting(10, "Steps between transcripts; 0 writes none.", least=0)
    groups: int = setting(16, "Most groups written for a step.", least=1)


@dataclasses.dataclass(frozen=True)
class WandbSettings:
    project: str = setting("", "The Weights & Biases project to log to; empty logs to none.")


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = setting(0, "Decides every random draw of the run.", least=0, most=2**31 - 1)
    steps: int = setting(150, "Training steps, each a rollout and a pass over it.", least=1)
    profile_step: int = setting(0, "Record this step with JAX's profiler; 0 is none.", least=0)
    model: ModelSettings = part(ModelSettings)
    game: GameSettings = part(GameSettings)
    population: PopulationSettings = part(PopulationSettings)
    rollout: RolloutSettings = part(RolloutSettings)
    credit: CreditSettings = part(CreditSettings)
    loss: LossSettings = part(LossSettings)
    optimizer: OptimizerSettings = part(OptimizerSettings)
    learner: LearnerSettings = part(LearnerSettings)
    sampler: SamplerSettings = part(SamplerSettings)
    mesh: MeshSettings = part(MeshSettings)
    eval: EvalSettings = part(EvalSettings)
    checkpoint: CheckpointSettings = part(CheckpointSettings)
    transcripts: TranscriptSettings = part(TranscriptSettings)
    wandb: WandbSettings = part(WandbSettings)
