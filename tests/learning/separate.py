"""A mini-batch, and its loss computed the naive way: each turn as a sequence of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.config.settings import LossSettings
from mage_jax.learning.batches import RowShape, pack
from mage_jax.learning.gradient import LearnerSpec
from tests import toy

TEMPERATURE, KL_WEIGHT, ENTROPY_WEIGHT = 0.6, 0.3, 0.05
ROWS = RowShape(rows=2, tokens=24, chunk=4)
CHOICES = ((7, 8, 0), (7, 9, 10, 11, 0), (7, 9, 10, 12, 0), (7, 13, 0))


def learner_spec(kl_weight=KL_WEIGHT, **decoder_fields):
    loss = LossSettings(kl_weight=kl_weight)
    return LearnerSpec(toy.decoder(**decoder_fields), loss, TEMPERATURE, "auto", ROWS.chunk)


def scored_turns(arrays, noise=0.0):
    """Turns that share, extend and repeat each other, with log-probabilities near the model's."""
    random, rules, turns = np.random.default_rng(0), toy.words(0, 9), []
    for member in range(5):
        prompt, note = rules + toy.words(member // 2, 2), (*toy.words(member, 2 * member), 0)
        later = prompt + note[:3] + toy.words(9, 3)
        turns += [toy.turn(prompt, note), toy.turn(later, CHOICES[member % 4], CHOICES)]
    for turn in [*turns, turns[0], toy.turn([5], [6, 1])]:
        request, tokens = turn.request, turn.response.tokens
        logprobs = toy.naive_logprobs(arrays, request, tokens, TEMPERATURE)
        logprobs += noise * random.standard_normal(len(tokens))
        yield (
            toy.turn(request.prompt, tokens, toy.choices_of(request), logprobs),
            random.standard_normal(),
        )


def packed(scored, rows=ROWS):
    return pack([toy.example(*pair) for pair in scored], rows)[0]


def naive_gradient(scored, arrays, reference, collection):
    """The gradient of the mean loss along one `collection` of `arrays`, and the logged means."""
    shape = (len(scored), ROWS.tokens)
    sequences, allowed = np.zeros((shape[0], shape[1] + 1), int), np.ones((*shape, 64), bool)
    weight, advantages, old = np.zeros((3, *shape), np.float32)
    for row, (turn, advantage) in enumerate(scored):
        prompt, tokens = turn.prompt, turn.response.tokens
        sequences[row, : len(prompt + tokens)] = prompt + tokens
        places = row, slice(len(prompt) - 1, len(prompt + tokens) - 1)
        allowed[places] = toy.permitted(turn.request, tokens)
        weight[places] = allowed[places].sum(-1) > 1
        advantages[places], old[places] = advantage, toy.logprobs_of(turn.response)
    grads, means = _differentiate(arrays, reference, sequences, allowed, weight, advantages, old)
    return grads[collection], means | {"tokens": weight.sum(), "fresh_tokens": weight.sum()}


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def _differentiate(arrays, reference, sequences, allowed, weight, advantage, old):
    def score(arrays):
        logits = jax.vmap(lambda row: toy.naive_logits(arrays, row, xp=jnp))(sequences[:, :-1])
        logprobs = jax.nn.log_softmax(jnp.where(allowed, logits / TEMPERATURE, -1e4))
        chosen = jnp.take_along_axis(logprobs, sequences[:, 1:, None], -1)[..., 0]
        return chosen, -(jnp.exp(logprobs) * logprobs).sum(-1)

    new, entropy = score(arrays)
    ratio, to_reference = jnp.exp(new - old), score(reference)[0] - new
    factor = jnp.where(advantage > 0, jnp.minimum(ratio, 1.2), jnp.clip(ratio, 0.8, 3))
    kl = jnp.exp(to_reference) - 1 - to_reference
    terms = {
        "loss": -advantage * factor - ENTROPY_WEIGHT * entropy + KL_WEIGHT * kl,
        "entropy": entropy,
        "kl": kl,
        "approx_kl": ratio - 1 - (new - old),
        "clip_fraction": jnp.where(advantage > 0, ratio > 1.2, ratio < 0.8),
        "logprob_gap_mean": jnp.abs(new - old),
    }
    means = {name: (term * weight).sum() / weight.sum() for name, term in terms.items()}
    return means["loss"], means | {"logprob_gap": (jnp.abs(new - old) * weight).max()}
