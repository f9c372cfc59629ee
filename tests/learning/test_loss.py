import jax
import numpy as np

from mage_jax.config.settings import LossSettings
from mage_jax.learning import loss
from mage_jax.models.products import FORBIDDEN


@jax.jit
def surrogate(log_ratio, advantage):
    """Its value, its slope along the log-ratio, and where it is clipped."""
    value, pull_back, clipped = jax.vjp(
        lambda x: loss.ppo(loss.SampledTokens(x, 0 * x, advantage, x), LossSettings()),
        log_ratio,
        has_aux=True,
    )
    return value, *pull_back(np.ones(value.shape, np.float32)), clipped


def test_the_surrogate_by_hand():
    ratio, advantage, *expected = np.array(
        [
            # ratio, advantage, loss, slope, clipped
            [1.0, 2, -2.0, -2.0, 0],
            [0.5, 2, -1.0, -1.0, 0],
            [1.5, 2, -2.4, 0.0, 1],
            [1.0, -2, 2.0, 2.0, 0],
            [0.5, -2, 1.6, 0.0, 1],
            [1.5, -2, 3.0, 3.0, 0],
            [5.0, -2, 6.0, 0.0, 0],
            [5.0, 0, 0.0, 0.0, 0],
        ]
    ).T
    np.testing.assert_allclose(surrogate(np.log(ratio), advantage), expected, atol=1e-6)


def test_a_huge_log_ratio_has_a_finite_loss_and_no_slope():
    value, slope, _ = surrogate(np.float32([200, 200, 200, -200]), np.float32([1, -1, 0, -1]))
    np.testing.assert_allclose(value, [-1.2, 3, 0, 0.8], atol=1e-6)
    np.testing.assert_array_equal(slope, 0)
    assert np.isfinite(jax.jit(jax.value_and_grad(loss.k3))(-200.0, 0.0)).all()


def test_k3_averages_to_the_kl_divergence():
    ours, theirs = np.array([0.5, 0.5]), np.array([0.25, 0.75])
    estimates = np.asarray(jax.jit(loss.k3)(np.log(ours), np.log(theirs)))
    np.testing.assert_allclose(estimates, [0.193147, 0.094535], atol=1e-6)
    np.testing.assert_allclose(ours @ estimates, ours @ np.log(ours / theirs), atol=1e-6)


def test_forbidden_tokens_add_no_entropy():
    logits = np.float32([[7, 7, FORBIDDEN, 7 + np.log(2)], [FORBIDDEN, 3, FORBIDDEN, FORBIDDEN]])
    logprob, entropy = jax.jit(loss.logprob_and_entropy)(logits, np.array([3, 1]))
    np.testing.assert_allclose(logprob, [np.log(0.5), 0], atol=1e-6)
    np.testing.assert_allclose(entropy, [1.5 * np.log(2), 0], atol=1e-6)
