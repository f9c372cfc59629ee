"""A mini-batch as the learner takes it: rows of prefix trees, and the tokens sampled in them."""

import flax.struct
import jax


@flax.struct.dataclass
class Targets:
    """Sampled tokens, and the sites at which they are predicted. Padding comes last in both.

    A site is a node and a token. Targets that share one share its logits too.
    """

    # For each site:
    node: jax.Array  # [M, B, N] The node whose hidden state predicts the token.
    token: jax.Array  # [M, B, N] An index into `allowed`, where that is given.
    allowed: jax.Array | None  # [M, B, N, C] Padded with −1.
    # For each target:
    site: jax.Array  # [M, B, N]
    weight: jax.Array  # [M, B, N] 1, or 0 for padding.
    turn: jax.Array  # [M, B, N] The number of its turn within the row.
    turn_tokens: jax.Array  # [M, B, N] How many targets that turn has.
    advantage: jax.Array  # [M, B, N]
    sampler_logprob: jax.Array  # [M, B, N]
    old_logprob: jax.Array  # [M, B, N] The sampler's, unless the learner has recomputed it.


@flax.struct.dataclass
class Batch:
    """Only the first `microbatches` of M are computed, so that one shape serves many sizes."""

    tokens: jax.Array  # [M, B, T]
    positions: jax.Array  # [M, B, T]
    ends: jax.Array  # [M, B, T] See `forest`.
    targets: tuple[Targets, ...]  # Those from the whole vocabulary, those among actions, or both.
    microbatches: jax.Array  # []
