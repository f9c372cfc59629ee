"""The checks that run the real sampler and learner, on random weights and random prompts."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.config.settings import Settings
from mage_jax.devices import hosts, roofline
from mage_jax.devices.placement import Placement
from mage_jax.doctor.findings import Unhealthy
from mage_jax.learning import packing, update
from mage_jax.learning.learner import Learner
from mage_jax.learning.optimizers import Rates
from mage_jax.models import sharding, tiny
from mage_jax.models.hub import ModelFiles
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.sampling.sampler import Sampler
from mage_jax.session.weights import ModelWeights
from mage_jax.tokens.chat import Codec
from mage_jax.tokens.requests import Free, Request
from mage_jax.tracking.metrics import update_flops

_LONGEST, _MOST_NEW_TOKENS = 2048, 128
_MICROBATCHES, _UPDATES = 4, 4
_ADAPTER_RATE, _FULL_RATE, _SGD_RATE = 1e-4, 1e-5, 5e-2  # These show through bfloat16's rounding.
_CPU_FLOAT32_GAP, _GAP = 1e-4, 5e-2  # Of the mean difference in log-probability.


class Trial:
    """A model that samples, learns and samples again. It notes its speeds in `measured`."""

    def __init__(
        self, settings: Settings, placement: Placement, measured: dict[str, float]
    ) -> None:
        self._settings, self._placement, self._measured = settings, placement, measured
        self._codec = Codec(tiny.tiny_chat([], []))
        self._weights = ModelWeights(
            settings, ModelFiles(settings.model.source), self._codec, placement
        )
        self._weights.writable[:] = True
        self._peak = roofline.peak_of(jax.local_devices()[0].device_kind)
        rate = _ADAPTER_RATE if settings.model.lora_rank else _FULL_RATE
        self._rates = Rates(_SGD_RATE if settings.optimizer.name == "sgd" else rate, 0.0)

    def check_update(self) -> str:
        """A few updates that reward the same responses lower their loss."""
        examples, losses, times = self._sample(), [], []
        for _ in range(_UPDATES):
            started = time.perf_counter()
            row = self._learner.learn([examples], self._rates)
            jax.block_until_ready(self._learner.state)
            times.append(time.perf_counter() - started)
            losses.append(row["loss"] - self._settings.loss.kl_weight * row.get("kl", 0))
        rate = update_flops(row, self._placement.learner) / min(times)
        self._measured["update_tokens_per_second"] = row["tokens/packed"] / min(times)
        self._measured["update_teraflops_per_device"] = rate / 1e12
        self._measured["update_flop_utilisation"] = rate / self._peak.flops_per_second
        course = f"the loss went from {losses[0]:.5f} to {losses[-1]:.5f} in {_UPDATES - 1} updates"
        if not losses[-1] < losses[0]:
            raise Unhealthy(f"It did not fall: {course}.")
        return course

    def check_agreement(self) -> str:
        """The learner gives sampled tokens the log-probabilities that the sampler gave them."""
        gap = self._learner.learn([self._sample()], self._rates)["logprob_gap_mean"]
        decoder = self._placement.learner.decoder
        exact = sharding.platform(decoder.mesh) == "cpu" and decoder.dtype == jnp.float32
        allowed = _CPU_FLOAT32_GAP if exact else _GAP
        if not gap <= allowed:
            raise Unhealthy(f"Log-probabilities differ by {gap:.2g} on average, over {allowed}.")
        return f"the sampler's and the learner's log-probabilities differ by {gap:.2g} on average"

    @functools.cached_property
    def _learner(self) -> Learner:
        spec, optimizer = self._placement.learner, self._settings.optimizer
        state = update.initial_state(spec, optimizer, self._weights.untrained())
        return Learner(spec, optimizer, self._placement.rows, state, self._weights.constants())

    @functools.cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._placement.sampler, self._weights.writable, self._codec)

    def _sample(self) -> list[packing.Example]:
        """Fills every replica's rows, and returns a few micro-batches of all hosts' responses."""
        spec, rows = self._placement.sampler, self._placement.rows
        per_row = -(-rows.tokens // min(spec.shapes.sequence_tokens, _LONGEST))
        length = rows.tokens // per_row  # So that the learner's rows are full.
        new, count = min(length // 2, _MOST_NEW_TOKENS), spec.shapes.full_rows
        size = (count * len(spec.replicas), length - new)
        random = np.random.default_rng(jax.process_index())
        tokens = random.integers(spec.decoder.architecture.vocabulary, size=size)
        prompts = [tuple(each) for each in tokens.tolist()]
        policy = jax.block_until_ready(self._weights.policy(self._learner.state.trained))
        options = SamplingOptions(self._settings.rollout.temperature)
        scheduler, times = self._sampler.serving({"": policy}, options), []
        # One call prefills, one lays out decoding's weights, and the last only decodes.
        for limit in (1, 2, new):
            started = time.perf_counter()
            requests = [Request(each, "", n, (Free(limit),)) for n, each in enumerate(prompts)]
            responses = scheduler.complete(requests)
            times.append(time.perf_counter() - started)

        steps = max(new - 1, 1) / times[-1]
        rate = steps * roofline.decode_bytes(spec, count * (length - new // 2))
        self._measured["prefill_tokens_per_second"] = size[0] * size[1] / times[0]
        self._measured["decode_tokens_per_second"] = len(prompts) * steps
        self._measured["decode_gigabytes_per_second"] = rate / 1e9
        self._measured["decode_bandwidth_utilisation"] = rate / self._peak.bytes_per_second

        ours = [packing.make_example(*each, 1.0) for each in zip(prompts, responses, strict=True)]
        examples = [each for share in hosts.all_gather(ours) for each in share if each]
        wanted = min(len(examples), _MICROBATCHES * rows.rows * per_row)
        return [examples[index * len(examples) // wanted] for index in range(wanted)]
