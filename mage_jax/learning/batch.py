"""A mini-batch as the learner takes it: rows of prefix trees, and the tokens sampled in them."""

import flax.struct
import jax


@flax.struct.dataclass
class Targets:
    """Sampled tokens, each with the node whose hidden state predicts it. Padding comes last."""

    node: jax.Array  # [M, B, N]
    token: jax.Array  # [M, B, N] An index into `allowed`, where that is given.
    weight: jax.Array  # [M, B, N] 1, or 0 for padding.
    advantage: jax.Array  # [M, B, N]
    sampler_logprob: jax.Array  # [M, B, N]
    old_logprob: jax.Array  # [M, B, N] The sampler's, unless the learner has recomputed it.
    allowed: jax.Array | None  # [M, B, N, C] Padded with −1.


@flax.struct.dataclass
class Batch:
    """Only the first `microbatches` of M are computed, so that one shape serves many sizes."""

    tokens: jax.Array  # [M, B, T]
    positions: jax.Array  # [M, B, T]
    ends: jax.Array  # [M, B, T] See `forest`.
    targets: tuple[Targets, ...]  # Those from the whole vocabulary, those among actions, or both.
    microbatches: jax.Array  # []
