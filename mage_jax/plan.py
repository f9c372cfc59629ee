"""`mage-jax plan`: whether a config compiles and fits on devices that are only described."""

import dataclasses

from ml_collections import ConfigDict

from mage_jax.config.settings import Settings
from mage_jax.devices import costs, topologies
from mage_jax.devices.memory import Plan, make_plan
from mage_jax.devices.placement import Placement, place
from mage_jax.models.attention import NO_KERNEL
from mage_jax.session.session import open_session
from mage_jax.session.sources import architecture_of


def plan(config: ConfigDict, topology: str) -> Plan:
    """Compiles `config` for `topology`, such as `v6e-16` or `h100x8`, with no weights or game."""
    limit = topologies.memory_of(topology)
    settings = open_session(config, None, "plan").settings
    placement = place_on(settings, topology)
    estimate = costs.estimate(settings, placement)
    return dataclasses.replace(make_plan(settings, placement, limit), estimate=estimate)


def place_on(settings: Settings, topology: str) -> Placement:
    """The placement on described devices. It needs `start_up(described=True)`."""
    on_cards, architecture = topologies.names_cards(topology), architecture_of(settings.model)
    devices, host = topologies.describe(topology)
    placement = place(settings, architecture, (0,), devices, host, topologies.memory_of(topology))
    if not on_cards or settings.model.attention == "plain":
        return placement
    # cuDNN needs a card, so this plans for the attention that would replace it.
    return dataclasses.replace(
        placement,
        learner=dataclasses.replace(placement.learner, attention=NO_KERNEL),
        sampler=dataclasses.replace(placement.sampler, attention=NO_KERNEL),
    )
