import dataclasses

import pytest

from mage_jax.errors import UserError
from mage_jax.models import architecture, weights
from mage_jax.models.families import rope
from tests import toy

CONFIG = architecture.to_config(toy.ARCHITECTURE)


@pytest.mark.parametrize("scaling", [None, rope.Llama3Scaling(8.0, 1.0, 4.0, 128)])
def test_a_written_config_reads_back(scaling):
    shape = dataclasses.replace(toy.ARCHITECTURE, family="llama", rope_scaling=scaling)
    assert architecture.from_config(architecture.to_config(shape)) == shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {}}, "lacks 'rope_theta'"),
        ({"model_type": "gemma"}, "'gemma' are not supported"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window is None"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        architecture.from_config(CONFIG | changes)


@pytest.mark.parametrize(("name", "billions"), [("0.6B", 0.6), ("1.7B", 1.7), ("4B", 4.0)])
def test_a_known_model_has_the_size_in_its_name(name, billions):
    shape = architecture.KNOWN[f"Qwen/Qwen3-{name}"]
    assert round((shape.layer_parameters + shape.vocabulary * shape.width) / 1e9, 1) == billions


def test_layer_parameters_counts_the_matrices_of_the_decoder():
    layers = weights.layout(toy.decoder(), "params")["layers"]
    sizes = [module["weight"].size for name, module in layers.items() if name.endswith("proj")]
    assert sum(sizes) == toy.ARCHITECTURE.layer_parameters
