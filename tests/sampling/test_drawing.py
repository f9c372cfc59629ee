import jax
import numpy as np
import pytest

from mage_jax.models.products import FORBIDDEN
from mage_jax.sampling.programs import draw
from mage_jax.tokens.requests import SamplingOptions

DRAWS = 2000
EVENLY = np.float32((np.arange(DRAWS) + 0.5) / DRAWS)
PLACES = [3, 127, 128, 299]  # On both sides of a block's edge, and in the padded last block.
CHANCES = [0.1, 0.4, 0.2, 0.3]


def draws(how, chances=CHANCES, uniforms=EVENLY, shared=False):
    logits = np.full((1 if shared else DRAWS, 300), FORBIDDEN, np.float32)
    logits[:, PLACES] = np.log(chances) + 5
    sources = np.zeros(DRAWS, np.int32) if shared else None
    return jax.device_get(jax.jit(draw)(logits, np.resize(uniforms, DRAWS), how, sources))


def drawn(*arguments, **options):
    result = draws(*arguments, **options)
    return result.index, result.logprob


def test_draws_that_share_a_row_of_logits_equal_those_with_their_own():
    shared, own = (draws(SamplingOptions(0.7), shared=each) for each in (True, False))
    np.testing.assert_array_equal(shared.index, own.index)
    np.testing.assert_allclose(shared.logprob, own.logprob, rtol=1e-5)


@pytest.mark.parametrize("how", [SamplingOptions(0.7, top_k=3), SamplingOptions(0.0)])
def test_the_bounds_hold_exactly_the_uniforms_that_draw_the_same_token(how):
    result = draws(how)
    inside = (result.low[:, None] <= EVENLY) & (result.high[:, None] > EVENLY)
    np.testing.assert_array_equal(inside, result.index[:, None] == result.index)


@pytest.mark.parametrize(
    ("how", "odds"),
    [
        (SamplingOptions(1.0), [1, 4, 2, 3]),
        (SamplingOptions(0.5), [1, 16, 4, 9]),
        (SamplingOptions(1.0, top_k=3), [0, 4, 2, 3]),
        (SamplingOptions(1.0, top_p=0.75), [0, 4, 2, 3]),
        (SamplingOptions(0.5, top_p=0.75), [0, 16, 0, 9]),
        (SamplingOptions(1.0, top_k=3, top_p=0.75), [0, 4, 0, 3]),  # 7/9 of what top-k has left.
        (SamplingOptions(1.0, top_k=1000, top_p=1e-6), [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_their_reported_probability(how, odds):
    tokens, logprobs = drawn(how)
    expected = np.zeros(300)
    expected[PLACES] = np.divide(odds, sum(odds))
    np.testing.assert_allclose(np.bincount(tokens, minlength=300), DRAWS * expected, atol=1)
    np.testing.assert_allclose(np.exp(logprobs), expected[tokens], rtol=1e-5)


def test_greedy_takes_the_first_of_the_best_tokens():
    tokens, logprobs = drawn(SamplingOptions(0.0), [0.1, 0.4, 0.1, 0.4])
    assert set(tokens) == {127}
    np.testing.assert_allclose(logprobs, np.log(0.4), rtol=1e-5)


def test_the_extreme_uniforms_never_draw_a_forbidden_token():
    tokens, _ = drawn(SamplingOptions(1.0), uniforms=np.float32([0, 1 - 2**-24]))
    assert set(tokens) == {3, 299}
