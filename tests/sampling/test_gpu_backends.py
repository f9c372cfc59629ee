"""The GPU's back end, run on a CPU, against the plain one."""

import jax
import numpy as np
import pytest

from mage_jax.sampling import accelerators
from mage_jax.sampling.cache import CacheBackend
from mage_jax.sampling.sampler import Sampler
from mage_jax.tokens.requests import SamplingOptions
from tests import toy
from tests.sampling.test_sampler import RULES, assert_uncached, mixed_requests


def test_a_row_attends_over_its_own_range_and_nothing_else():
    """The rows are empty, short, windowed and longer than one turn of the loop."""
    random = np.random.default_rng(0)
    starts, stops = np.array([[0, 0, 0, 301, 5], [0, 1, 65, 333, 17000]], np.int32)
    pages = 1 + random.permutation(5 * 1070).reshape(5, 1070).astype(np.int32)
    queries = random.standard_normal((5, 6, 16), np.float32)
    cache, expected = np.full((1 + pages.size, 16, 4, 16), np.nan, np.float32), 0 * queries
    cache[0] = 7  # The scratch page.
    for row in range(1, 5):
        at = np.arange(starts[row], stops[row])
        entries = cache[pages[row, at // 16], at % 16] = random.standard_normal((len(at), 4, 16))
        for head in range(6):
            keys, values = entries[:, head // 3 * 2], entries[:, head // 3 * 2 + 1]
            odds = np.exp(keys @ queries[row, head] / 4)
            expected[row, head] = odds @ values / odds.sum()
    mixed = accelerators.attend_in_place(queries, cache, pages, starts, stops)
    np.testing.assert_allclose(mixed, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("rank", "tensor"), [(toy.LORA_RANK, 1), pytest.param(0, 2, marks=pytest.mark.slow)]
)
def test_it_gives_the_tokens_and_log_probabilities_of_the_plain_back_end(rank, tensor):
    model, requests = (
        toy.decoder(lora_rank=rank, mesh=toy.mesh(tensor=tensor)),
        mixed_requests()[:6],
    )
    arrays = toy.variables(model)
    plain, ours = (
        toy.sample(
            toy.sampler_spec(model, each, page_size=4), toy.on_devices(model, arrays), requests
        )
        for each in (CacheBackend(), accelerators.InPlace())
    )
    assert [each.tokens for each in ours] == [each.tokens for each in plain]
    for one, other in zip(ours, plain, strict=True):
        np.testing.assert_allclose(toy.logprobs_of(one), toy.logprobs_of(other), rtol=0, atol=1e-5)
    assert_uncached(requests, ours, arrays)


def test_rows_decode_over_one_copy_of_their_prefix():
    """The cache could not hold eight copies, and no request waits."""
    model = toy.decoder()
    spec, arrays = (
        toy.sampler_spec(model, accelerators.InPlace(), page_size=4, pages=24),
        toy.variables(model),
    )
    requests = [toy.request((*RULES, 2 + member), 6, member) for member in range(8)]
    sampler = Sampler(spec, toy.WRITABLE, toy.CODEC)
    scheduler = sampler.serving({"agent": arrays}, SamplingOptions(1.0))
    assert_uncached(requests, scheduler.complete(requests), arrays)
    assert (scheduler.usage.prefilled, scheduler.usage.offered_slots) == (20 + 8 * 2, 0)


def test_adapters_stay_apart_and_share_one_copy_of_their_base():
    model = toy.decoder(lora_rank=toy.LORA_RANK)
    agent, other = (toy.variables(model, seed) for seed in (0, 1))
    policies = {"agent": agent, "snapshot": agent | {"adapter": other["adapter"]}}
    ours, theirs = map(accelerators.InPlace().for_decoding(model, policies), policies)
    assert ours["params"] is theirs["params"]
    for collection, tree in (("params", agent), ("adapter", other)):
        second = jax.tree.map(lambda stack: stack[1], tree[collection]["layers"])
        np.testing.assert_array_equal(toy.flat(theirs[collection]["layers_1"]), toy.flat(second))
