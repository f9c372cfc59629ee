"""What a first run on real accelerators would meet."""

import math
import socket
import types

import jax
import pytest

from mage_jax.devices import costs, hosts, startup
from mage_jax.models import sharding
from mage_jax.sampling import accelerators
from mage_jax.sampling.sampler import Sampler
from mage_jax.tokens.requests import SamplingOptions
from tests import toy

LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"


@pytest.fixture
def config(monkeypatch):
    """A copy of JAX's config, which is all that the code under test can change."""
    values = dict(jax.config.values)
    monkeypatch.setattr(type(jax.config), "values", values)
    monkeypatch.setattr(jax.config, "update", values.__setitem__)
    return values


@pytest.mark.parametrize(
    ("shared", "off"), [("gs://bucket/run/cache", True), ("/run/cache", False)]
)
def test_xlas_own_caches_are_kept_out_of_a_bucket(config, shared, off):
    config["jax_compilation_cache_dir"] = None
    startup.start_up(shared)
    assert (config["jax_persistent_cache_enable_xla_caches"] == "none") == off


@pytest.mark.parametrize(
    ("platform", "chips", "cached"), [("tpu", 4, False), ("tpu", 8, True), ("gpu", 4, True)]
)
def test_programs_for_some_of_a_tpus_chips_are_not_cached(
    config, monkeypatch, platform, chips, cached
):
    monkeypatch.setattr(sharding, "platform", lambda mesh: platform)
    startup.protect_chips(toy.mesh(tensor=chips))
    with startup.caching_programs():
        assert config[LEAST_SECONDS] <= 1
    startup.start_up()
    assert math.isfinite(config[LEAST_SECONDS]) == cached


@pytest.fixture
def network(monkeypatch):
    """A made-up resolver and made-up interfaces, so that nothing is looked up or opened."""
    own = {"127.0.1.1", "192.0.2.1", "2001:db8::1"}
    names = {address: [address] for address in (*own, "192.0.2.9")}
    names |= {"node-1": ["127.0.1.1"], "node-2": ["127.0.1.1", "192.0.2.1"]}
    names |= {"service": ["192.0.2.9"]}

    def resolve(name, port, type):
        if name not in names:
            raise socket.gaierror
        return [(socket.AF_INET, type, 0, "", (address, port)) for address in names[name]]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(hosts, "_is_own", lambda family, address: address[0] in own)


@pytest.mark.parametrize(
    ("coordinator", "bound"),
    [
        *((each, each) for each in ("127.0.0.1:7", "localhost:7", "[::1]:7")),
        *((each, each) for each in ("192.0.2.1:7", "[2001:db8::1]:7", "node-2:7")),
        *((each, None) for each in ("node-1:7", "192.0.2.9:7", "service:7", "unknown:7")),
    ],
)
def test_a_coordinator_binds_to_its_address_if_it_has_it(network, monkeypatch, coordinator, bound):
    calls = []
    monkeypatch.setattr(hosts, "_initialize", lambda **where: calls.append(where))
    hosts.join(coordinator, 2, 0)
    assert [each["coordinator_bind_address"] for each in calls] == [bound]


def test_an_address_is_a_hosts_own_if_it_can_bind_to_it():
    assert hosts._is_own(socket.AF_INET, ("127.0.0.1", 0))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert not hosts._is_own(socket.AF_INET, taken.getsockname())


@pytest.mark.slow
def test_the_decode_program_that_was_checked_for_size_is_the_one_that_runs():
    placement = toy.placement(2)
    model = placement.sampler.decoder
    spec = toy.sampler_spec(model, accelerators.InPlace(), page_size=16, sequence_tokens=48)
    trained = toy.on_devices(placement.learner.decoder, toy.variables(model))["params"]
    policies, compiled = {"agent": {"params": placement.to_sampler("params", trained)}}, []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        costs.lower_decode(spec).compile()
        scheduler = Sampler(spec, toy.WRITABLE, toy.CODEC).serving(policies, SamplingOptions(0.7))
        scheduler.complete([toy.request((5, 6), 8)])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert scheduler.usage.decoded and compiled.count("jit(decode)") == 1


def test_an_abandoned_read_is_dropped_and_any_other_complaint_is_not():
    async def read():
        pass

    shown, source = [], read()
    hook = startup._QuietOnLateTransfers(shown.append)
    for text in ("See full TensorStore details: …", "Something else"):
        hook(types.SimpleNamespace(object=source, exc_value=Exception(text)))
    source.close()
    assert [str(each.exc_value) for each in shown] == ["Something else"]
