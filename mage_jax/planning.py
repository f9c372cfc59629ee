"""`mage-jax plan`: whether a config compiles and fits on devices that are only described."""

from ml_collections import ConfigDict

from mage_jax.devices import slices
from mage_jax.devices.memory import Plan, make_plan
from mage_jax.models.spec import architecture_of
from mage_jax.session.opening import open_session


def plan(config: ConfigDict, topology: str) -> Plan:
    """Compiles `config` for `topology`, such as `v6e-16`, with no weights, game or tokenizer."""
    limit = slices.chip_bytes(topology)
    settings = open_session(config, None, "plan").settings
    placement = slices.place_on_slice(settings, architecture_of(settings.model), topology)
    return make_plan(settings, placement, limit)
