"""The config's sections about the model."""

import dataclasses

from mage_jax.config.sections.declaring import part, setting


@dataclasses.dataclass(frozen=True)
class TinySettings:
    layers: int = setting(2, "Layers of the `tiny` model.", least=1, most=128)
    width: int = setting(64, "Its width; the MLP is twice as wide.", least=4, most=16384)
    heads: int = setting(4, "Its attention heads.", least=1, most=128)


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    source: str = setting(
        "tiny",
        "A [model or PEFT adapter](models.md), as a hub id, folder or `gs://` URL; an earlier run,"
        " as `run:WORKDIR[@STEP]`; or `tiny`, a random model.",
    )
    revision: str = setting(
        "", "The branch, tag or commit of a source on the hub. A run keeps the commit that it used."
    )
    random_weights: bool = setting(
        False, "Keep the source's architecture, but start at random with the tiny tokenizer."
    )
    tiny: TinySettings = part(TinySettings)
    lora_rank: int = setting(
        0, "Rank of the LoRA adapter; 0 trains every weight.", least=0, most=2**14
    )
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
