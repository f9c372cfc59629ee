"""The whole config, made of the sections in `config.sections`.

Users edit it as an `ml_collections.ConfigDict`; `config.checking` checks that and freezes it
into `Settings`, which is what the rest of the package reads.
"""

import dataclasses

from mage_jax.config.sections.declaring import part, setting
from mage_jax.config.sections.devices import LearnerSettings, MeshSettings, SamplerSettings
from mage_jax.config.sections.games import ApiSettings, GameSettings, PopulationSettings
from mage_jax.config.sections.learning import (
    CreditSettings,
    LossSettings,
    OptimizerSettings,
    WarmStartSettings,
)
from mage_jax.config.sections.model import ModelSettings
from mage_jax.config.sections.prompts import PromptSettings
from mage_jax.config.sections.records import CheckpointSettings, TranscriptSettings, WandbSettings
from mage_jax.config.sections.rollout import EvalSettings, RolloutSettings


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = setting(0, "Decides every random draw of the run.", least=0, most=2**31 - 1)
    steps: int = setting(
        150, "Training steps, each a rollout and a pass over it.", least=1, most=10**12
    )
    profile_step: int = setting(0, "Record this step with JAX's profiler; 0 is none.", least=0)
    model: ModelSettings = part(ModelSettings)
    game: GameSettings = part(GameSettings)
    population: PopulationSettings = part(PopulationSettings)
    api: ApiSettings = part(ApiSettings)
    rollout: RolloutSettings = part(RolloutSettings)
    prompts: PromptSettings = part(PromptSettings)
    warm_start: WarmStartSettings = part(WarmStartSettings)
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
