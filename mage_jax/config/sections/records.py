"""The config's sections about what a run saves and logs."""

import dataclasses

from mage_jax.config.sections.declaring import setting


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
