"""Requests of several segments, and requests that are decoded together while they are equal."""

import dataclasses

import numpy as np
import pytest

from mage_jax import RunError, seeds
from mage_jax.sampling.sampler import Sampler
from mage_jax.tokens.requests import Choice, Forced, Free, Request, SamplingOptions
from tests import toy

AGENT = toy.variables(toy.decoder())
RULES = toy.words(0, 21)
OPTIONS = ((20, 21, 0), (20, 22, 0), (23, 0))
GUIDED = (Free(9, "<a>"), Choice(OPTIONS), Forced((30, 31)), Free(24))
# The stop tokens, the pieces of the tag, the think tags and a few letters.
FEW = np.isin(np.arange(64), [0, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 58, 59])


def sample(requests, temperature, writable=toy.WRITABLE, **shapes):
    sampler = Sampler(toy.sampler_spec(**shapes), writable, toy.CODEC)
    scheduler = sampler.serving({"agent": AGENT}, SamplingOptions(temperature))
    return scheduler.complete(requests), scheduler.usage


def group(size, segments):
    return [Request(RULES, "agent", seed, segments) for seed in range(size)]


def assert_drawn_as_without_a_cache(request, response, temperature, writable):
    logits = toy.naive_logits(AGENT, request.prompt + response.tokens)[len(request.prompt) - 1 :]
    for drawn in response.drawn:
        allowed = np.isin(np.arange(64), drawn.allowed) if drawn.allowed else writable
        for at, (token, logprob) in enumerate(
            zip(drawn.tokens, drawn.logprobs, strict=True), drawn.start
        ):
            odds = np.where(allowed, np.exp(np.float64(logits[at]) / temperature), 0)
            chances = odds / odds.sum()
            assert logprob == pytest.approx(np.log(chances[token]), abs=1e-4)
            into = (
                seeds.uniform(int(request.seed), at) + getattr(request.seed, "shift", 0)
            ) % 1 - chances[:token].sum()
            assert -1e-4 < into < chances[token] + 1e-4


@pytest.mark.parametrize("page_size", [1, 4])
def test_segments_equal_uncached_and_always_hold_their_tag_and_a_choice(page_size):
    requests = group(96, GUIDED)
    responses, _ = sample(requests, 3.0, FEW, page_size=page_size, pages=200 // page_size)
    endings = set()
    for request, response in zip(requests, responses, strict=True):
        assert_drawn_as_without_a_cache(request, response, 3.0, FEW)
        reasoning = toy.CODEC.decode(response.segment(0))
        assert reasoning.endswith("<a>") and 0 not in response.segment(0)
        assert reasoning.rfind("<think>") <= reasoning.rfind("</think>")
        assert response.segment(1) in OPTIONS and response.segment(2) == (30, 31)
        own = [token for d in response.drawn if d.start < response.ends[0] for token in d.tokens]
        endings.add("stopped" if own[-1] == 0 else "cut off" if len(own) == 9 else "tagged")
    assert endings == {"stopped", "cut off", "tagged"}


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("segments", [(Free(14),), GUIDED], ids=["free", "guided"])
def test_decoding_together_gives_the_tokens_of_decoding_apart(segments, page_size):
    """At a low temperature the members part here and there, and not all at the first token."""
    requests = group(24, segments)
    together, usage = sample(requests, 0.15, page_size=page_size)
    apart = [sample([request], 0.15, page_size=page_size) for request in requests]
    assert [each.tokens for each in together] == [each.tokens for (each,), _ in apart]
    assert 3 < len({each.tokens for each in together}) < 24
    assert usage.decoded < sum(each.decoded for _, each in apart)


@pytest.mark.parametrize("temperature", [0.15, 3.0])
def test_requests_with_one_seed_each_draw_at_their_own_shift(temperature):
    requests = [Request(RULES, "agent", seeds.Shifted(0, n / 8), GUIDED) for n in range(8)]
    responses, _ = sample(requests, temperature)
    assert len({each.tokens for each in responses}) > 1
    for request, response in zip(requests, responses, strict=True):
        assert_drawn_as_without_a_cache(request, response, temperature, toy.WRITABLE)


@pytest.mark.parametrize(("page_size", "decodes"), [(1, False), (4, True)])
def test_two_free_tokens_are_decoded_only_where_pages_are_longer_than_one(page_size, decodes):
    requests = group(8, (Free(2),))
    responses, usage = sample(requests, 1.0, page_size=page_size)
    assert bool(usage.decode_steps) == decodes and max(len(each.tokens) for each in responses) == 2
    for request, response in zip(requests, responses, strict=True):
        assert_drawn_as_without_a_cache(request, response, 1.0, toy.WRITABLE)


def test_equal_continuations_cost_what_one_does():
    (one,), alone = sample(group(1, (Free(14),)), 0.0)
    many, together = sample(group(100, (Free(14),)), 0.0)
    assert {each.tokens for each in many} == {one.tokens} and len(one.tokens) > 5
    assert together == alone


def test_a_choice_after_free_text_does_not_compute_that_text_again():
    (response,), usage = sample(group(1, (Free(14), Choice(((5, 0), (6, 0))))), 0.0)
    assert response.ends[0] > 5 and usage.prefilled == len(RULES) + 1


@pytest.mark.parametrize("segment", [Free(3), Choice(OPTIONS)])
def test_a_model_with_an_infinite_weight_cannot_play(segment):
    broken = toy.variables(toy.decoder())
    broken["params"]["layers"]["up_proj"]["weight"][0, 0, 0] = np.inf
    request = dataclasses.replace(toy.request(RULES), segments=(segment,))
    with pytest.raises(RunError, match="logits of 'agent' are not finite"):
        toy.sample(toy.sampler_spec(), broken, [request], temperature=0.0)
