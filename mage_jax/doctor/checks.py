"""The checks of a machine: its devices, a collective, the work directory, and a short run."""

import contextlib
import dataclasses
import functools
import math
import time
import timeit
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mage_jax.config.settings import Settings
from mage_jax.devices import costs, hosts, machine
from mage_jax.devices.placement import Placement
from mage_jax.errors import RunError
from mage_jax.learning import batches, update
from mage_jax.learning.learner import Learner
from mage_jax.learning.update import Rates
from mage_jax.models import sharding
from mage_jax.models.hub import ModelFiles
from mage_jax.models.spec import tiny_chat
from mage_jax.sampling.sampler import Sampler
from mage_jax.session.weights import ModelWeights
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Free, Request, SamplingOptions
from mage_jax.tracking import update_flops
from mage_jax.workdir import storage
from mage_jax.workdir.checkpoints import CheckpointStore
from mage_jax.workdir.layout import Workdir

_REPEATS = 3
_LONGEST, _MOST_NEW_TOKENS = 2048, 128
_MICROBATCHES, _UPDATES = 4, 4
_ADAPTER_RATE, _FULL_RATE, _SGD_RATE = 1e-4, 1e-5, 5e-2  # These show through bfloat16's rounding.
_CPU_FLOAT32_GAP, _GAP = 1e-4, 5e-2  # Of the mean difference in log-probability.


class Unhealthy(Exception):
    """What a check raises when its result is wrong."""


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclasses.dataclass(frozen=True)
class Findings:
    """The verdict of all hosts, with the first host's figures.

    Attributes:
      system: The versions, the devices and the model.
      measured: Speeds by name. A utilisation is NaN for a device whose peak we do not know.
    """

    system: Mapping[str, str]
    checks: Sequence[Check]
    measured: Mapping[str, float]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        measured = {name: None if math.isnan(x) else x for name, x in self.measured.items()}
        return {"ok": self.ok} | dataclasses.asdict(self) | {"measured": measured}

    def __str__(self) -> str:
        paragraphs = (
            [f"{name:<10}{value}" for name, value in self.system.items()],
            [f"{'ok' if c.ok else 'FAILED':<10}{c.name}: {c.detail}" for c in self.checks],
            [f"{name:<36}{_figure(name, value)}" for name, value in self.measured.items()],
        )
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def check_devices(measured: dict[str, float]) -> str:
    """JAX uses the machine's accelerator, the hosts are alike, and each device multiplies right."""
    local = jax.local_devices()
    kind, on_cpu = local[0].device_kind, local[0].platform == "cpu"
    kinds = set(hosts.all_gather(f"{len(local)} × {kind} with JAX {jax.__version__}"))
    if len(kinds) > 1:
        raise Unhealthy(f"The hosts differ: {', and '.join(sorted(kinds))}.")
    chose_cpu = jax.config.values["jax_platforms"] == "cpu"
    if on_cpu and not chose_cpu and (machine.has_gpu() or machine.has_tpu()):
        raise Unhealthy(
            "This machine has an accelerator, but JAX uses the CPU. Install the 'gpu' or 'tpu'"
            " extra, or set JAX_PLATFORMS=cpu if the CPU is what you want."
        )
    small = np.random.default_rng(0).integers(-2, 3, (256, 256)).astype(np.float32)
    for device in local:  # Small whole numbers are exact at any precision.
        there = jax.device_put(small, device)
        if not np.array_equal(jnp.matmul(there, there), small @ small):
            raise Unhealthy(f"{device} gives a wrong matrix product.")

    large = jnp.ones(2**24 if on_cpu else 2**28, jnp.float32, device=local[0])
    rate = 2 * large.nbytes / _best_seconds(lambda: large + 1)
    measured["memory_gigabytes_per_second"] = rate / 1e9
    measured["memory_bandwidth_utilisation"] = rate / costs.peak_of(kind).bytes_per_second
    return f"{len(jax.devices())} × {kind}, on {jax.process_count()} host(s)"


def check_collective(measured: dict[str, float]) -> str:
    """A sum over all devices of all hosts reaches each of them."""
    parts = _numbered(2**18 if jax.local_devices()[0].platform == "cpu" else 2**24)
    count, mesh = len(parts), parts.sharding.mesh
    add = jax.jit(
        jax.shard_map(
            lambda part: jax.lax.psum(part, sharding.ROWS),
            mesh=mesh,
            in_specs=PartitionSpec(sharding.ROWS),
            out_specs=PartitionSpec(),
        )
    )
    total, seconds = add(parts), _best_seconds(lambda: add(parts))
    if count > 1:
        measured["all_reduce_gigabytes_per_second"] = total.nbytes / seconds / 1e9
    for shard in total.addressable_shards:
        if not (np.asarray(shard.data) == count * (count + 1) // 2).all():
            raise Unhealthy(f"The sum over {count} devices is wrong on {shard.device}.")
    return f"a sum over {count} device(s) is right on each"


def check_checkpoint(workdir: Workdir) -> str:
    """All hosts see one work directory, and a sharded array comes back from it unchanged."""
    folder, was_there = workdir.trial / hosts.all_gather(uuid.uuid4().hex)[0], workdir.root.exists()
    hosts.all_gather(None)  # Every host has looked before the leader makes the folder.
    saved = _numbered(2**16)
    try:
        with hosts.failing_together(OSError):
            if hosts.is_leader():
                storage.write(folder / "leader", "here")
        if not all(hosts.all_gather((folder / "leader").exists())):
            raise Unhealthy("The hosts do not share the work directory.")
        with contextlib.closing(CheckpointStore(folder / "checkpoints")) as store:
            store.save(1, {"trial": {"array": saved}}, {})
            store.wait()
            layout = jax.ShapeDtypeStruct(saved.shape, saved.dtype, sharding=saved.sharding)
            restored = store.restore(1, {"trial": {"array": layout}})[0]["trial"]["array"]
        if not jnp.array_equal(restored, saved):
            raise Unhealthy(f"An array came back changed from {workdir.root}.")
    except (OSError, RunError) as error:
        raise Unhealthy(f"Cannot use {workdir.root}: {error}") from error
    finally:
        hosts.all_gather(None)  # No host is still reading.
        if hosts.is_leader():
            with contextlib.suppress(OSError):  # Each of the later ones goes only if it is empty.
                folder.rmtree()
                workdir.trial.rmdir()
                if not was_there:
                    workdir.root.rmdir()
    return f"saved and restored in {workdir.root}"


class Trial:
    """A model that samples, learns and samples again. It notes its speeds in `measured`."""

    def __init__(
        self, settings: Settings, placement: Placement, measured: dict[str, float]
    ) -> None:
        self._settings, self._placement, self._measured = settings, placement, measured
        self._codec = Codec(tiny_chat([], []))
        self._weights = ModelWeights(
            settings, ModelFiles(settings.model.source), self._codec, placement
        )
        self._weights.writable[:] = True
        self._peak = costs.peak_of(jax.local_devices()[0].device_kind)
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

    def _sample(self) -> list[batches.Example]:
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
        rate = steps * costs.decode_bytes(spec, count * (length - new // 2))
        self._measured["prefill_tokens_per_second"] = size[0] * size[1] / times[0]
        self._measured["decode_tokens_per_second"] = len(prompts) * steps
        self._measured["decode_gigabytes_per_second"] = rate / 1e9
        self._measured["decode_bandwidth_utilisation"] = rate / self._peak.bytes_per_second

        ours = [batches.make_example(*each, 1.0) for each in zip(prompts, responses, strict=True)]
        examples = [each for share in hosts.all_gather(ours) for each in share if each]
        wanted = min(len(examples), _MICROBATCHES * rows.rows * per_row)
        return [examples[index * len(examples) // wanted] for index in range(wanted)]


def _figure(name: str, value: float) -> str:
    if math.isnan(value):
        return "unknown peak"
    if name.endswith("utilisation"):
        return f"{value:.0%}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _best_seconds(work: Callable[[], Any]) -> float:
    """The least time of a few calls of `work`, which has been compiled."""
    return min(timeit.repeat(lambda: jax.block_until_ready(work()), number=1, repeat=_REPEATS))


def _numbered(width: int) -> Any:
    """[devices, width], in which device n holds a row of n + 1."""
    count = len(jax.devices())
    mesh = sharding.make_mesh(jax.devices(), 1, count, 1)
    rows = np.broadcast_to(np.arange(1, count + 1, dtype=np.float32)[:, None], (count, width))
    where = NamedSharding(mesh, PartitionSpec(sharding.ROWS))
    return jax.make_array_from_callback(rows.shape, where, rows.__getitem__)
