"""The weights that the learner hands to the sampler."""

import jax
import numpy as np
import pytest

from mage_jax.models import weights
from tests import toy


@pytest.mark.parametrize(
    ("devices", "mesh", "dtype"), [(1, {}, "float32"), (8, {"data": 2, "tensor": 2}, "bfloat16")]
)
def test_the_samplers_copy_outlives_the_learners_weights(devices, mesh, dtype):
    placement = toy.placement(devices, mesh=mesh, model={"dtype": dtype})
    learner, sampler = placement.learner.decoder, placement.sampler.decoder
    arrays = toy.variables(learner)
    trained = toy.on_devices(learner, arrays)["params"]
    copy = placement.to_sampler("params", trained)

    jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(trained)
    assert trained["embed_tokens"].is_deleted()
    np.testing.assert_array_equal(toy.flat(copy), toy.flat(arrays).astype(dtype))
    assert weights.shardings(copy) == weights.shardings(weights.layout(sampler, "params"))
