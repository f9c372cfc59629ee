import jax
import numpy as np

from mage_jax.models import weights
from tests import toy

ADAPTED = toy.decoder(lora_rank=toy.LORA_RANK)


def test_a_merged_adapter_gives_the_adapted_logits():
    arrays, tokens = toy.variables(ADAPTED), toy.words(0, 9)
    merge = jax.jit(weights.merge_adapter, static_argnums=0)
    merged = jax.device_get({"params": merge(ADAPTED, arrays["params"], arrays["adapter"])})
    expected = toy.naive_logits(arrays, tokens)
    np.testing.assert_allclose(toy.naive_logits(merged, tokens), expected, rtol=0, atol=1e-4)


def test_a_fresh_adapter_changes_nothing_but_can_learn():
    layers = jax.device_get(weights.random_weights(ADAPTED, "adapter", seed=0))["layers"]
    assert len(layers) == 7
    for factors in layers.values():
        assert not factors["b"].any()
        assert factors["a"].all() and (factors["a"][0] != factors["a"][1]).all()
