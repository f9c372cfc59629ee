"""The config's sections about how the work is laid out on the devices."""

import dataclasses

from mage_jax.config.sections.declaring import setting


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
        0, "Length of a packed row; 0 is the longest prompt and response.", least=0, most=2**21
    )
    rows_per_device: int = setting(1, "Rows of a micro-batch on each device.", least=1, most=2**16)
    logit_chunk: int = setting(256, "Tokens of a row whose logits exist at once.", least=1)
    remat: bool = setting(False, "Recompute each layer in the backward pass, to save memory.")


@dataclasses.dataclass(frozen=True)
class SamplerSettings:
    rows: int = setting(128, "Most responses that a host decodes at once.", least=1, most=2**16)
    cache_tokens: int = setting(
        0,
        "Size of a host's KV cache; 0 holds `rows` sequences of full length.",
        least=0,
        most=2**30,
    )
    prefill_tokens: int = setting(
        512, "Most prompt tokens computed in one call.", least=1, most=2**21
    )
    round_tokens: int = setting(
        16,
        "Most tokens decoded in one call, before finished rows are refilled.",
        least=1,
        most=2**16,
    )
    replicas: int = setting(
        0,
        "Copies of the model among which a host's devices, `rows` and cache are divided. 0 takes"
        " one for each GPU or TPU if the weights need at most a fifth of its memory, else 1.",
        least=0,
    )


@dataclasses.dataclass(frozen=True)
class MeshSettings:
    data: int = setting(1, "Copies of the weights, each on its own rows.", least=1)
    fsdp: int = setting(0, "Devices that split weights and rows; 0 takes all the rest.", least=0)
    tensor: int = setting(1, "Devices that split each layer.", least=1)
