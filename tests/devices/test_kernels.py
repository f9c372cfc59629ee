"""The comparison of kernels at the start of a run, on a CPU that is taken for a GPU."""

import dataclasses
import logging

import jax
import pytest

from mage_jax.devices import kernels
from mage_jax.models import attention, sharding
from mage_jax.sampling import accelerators
from mage_jax.sampling.cache import CacheBackend
from tests import toy


@pytest.fixture
def warnings(monkeypatch):
    """What is logged while CPUs are taken for GPUs."""
    monkeypatch.setattr(sharding, "platform", lambda mesh: "gpu")
    logged = []
    monkeypatch.setattr(
        logging.getLogger(kernels.__name__),
        "warning",
        lambda text, *parts: logged.append(text % parts),
    )
    return logged


def placement(backend):
    rollout = {"prompt_tokens": 192, "response_tokens": 64}
    placed = toy.placement(rollout=rollout, sampler={"rows": 4, "prefill_tokens": 128})
    return dataclasses.replace(placed, sampler=dataclasses.replace(placed.sampler, backend=backend))


def cudnn_that_refuses(monkeypatch, refuses):
    def cudnn(queries, keys, values, mask, causal):
        if refuses(*mask.shape[1:]):
            raise NotImplementedError("Unsupported sequence length.")
        return attention.plain(queries, keys, values, mask)

    monkeypatch.setattr(attention, "cudnn", cudnn)


def test_kernels_that_refuse_are_replaced(warnings):
    """cuDNN does not run on a CPU, and nor does the TPU's paged kernel."""
    ready = kernels.make_ready(placement(accelerators.Paged()), training=True)
    assert ready.learner.attention == ready.sampler.attention == attention.NO_KERNEL
    assert ready.sampler.backend == CacheBackend()
    assert [" was refused: " in each for each in warnings] == [True] * 3


@pytest.mark.slow
def test_sound_kernels_are_kept_in_silence(warnings, monkeypatch):
    cudnn_that_refuses(monkeypatch, lambda *_: False)
    placed = placement(accelerators.InPlace())
    assert kernels.make_ready(placed, training=True) == placed and not warnings


@pytest.mark.slow
def test_a_refusal_of_prefills_shapes_alone_and_a_wrong_decoder_are_found(warnings, monkeypatch):
    def short_sighted(queries, cache, pages, starts, stops, attend=accelerators.attend_in_place):
        return attend(queries, cache, pages, jax.numpy.maximum(stops - 200, 0), stops)

    cudnn_that_refuses(monkeypatch, lambda queries, keys: queries != keys)
    monkeypatch.setattr(accelerators, "attend_in_place", short_sighted)
    ready = kernels.make_ready(placement(accelerators.InPlace()), training=True)
    assert (ready.learner.attention, ready.sampler.attention) == ("auto", attention.NO_KERNEL)
    assert ready.sampler.backend == CacheBackend()
    assert "128 tokens over 512 was refused" in warnings[0] and "differs from" in warnings[1]
