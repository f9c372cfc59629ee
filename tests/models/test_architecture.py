import dataclasses

import pytest

from mage_jax.errors import UserError
from mage_jax.models import architecture, weights
from tests import toy

CONFIG = architecture.to_config(toy.ARCHITECTURE)
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}


@pytest.mark.parametrize("scaling", [None, architecture.Llama3Scaling(8.0, 1.0, 4.0, 128)])
@pytest.mark.parametrize("dropped", [(), ("rope_parameters",), ("rope_theta", "rope_scaling")])
def test_a_written_config_is_complete_in_both_spellings(scaling, dropped):
    shape = dataclasses.replace(toy.ARCHITECTURE, family="llama", rope_scaling=scaling)
    config = {k: v for k, v in architecture.to_config(shape).items() if k not in dropped}
    assert architecture.from_config(config) == shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": None, "rope_parameters": None}, "lacks 'rope_theta'"),
        ({"rope_parameters": YARN}, "'yarn' is not supported"),
        ({"rope_scaling": YARN}, "'yarn' is not supported"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "'linear' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma"}, "'gemma' are not supported"),
        ({"use_sliding_window": True}, "use_sliding_window"),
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
