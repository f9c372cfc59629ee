"""The checks that need no model: the devices, a collective and the work directory."""

import contextlib
import time
import uuid
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mage_jax.devices import hosts, machine, roofline
from mage_jax.doctor.findings import Unhealthy
from mage_jax.errors import RunError
from mage_jax.models import sharding
from mage_jax.workdir import storage
from mage_jax.workdir.checkpoints import CheckpointStore
from mage_jax.workdir.layout import Workdir

_REPEATS = 3


def best_seconds(work: Callable[[], Any]) -> float:
    """The least time of a few calls of `work`, which has been compiled."""
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return min(times)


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
    rate = 2 * large.nbytes / best_seconds(lambda: large + 1)
    measured["memory_gigabytes_per_second"] = rate / 1e9
    measured["memory_bandwidth_utilisation"] = rate / roofline.peak_of(kind).bytes_per_second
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
    total, seconds = add(parts), best_seconds(lambda: add(parts))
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


def _numbered(width: int) -> Any:
    """[devices, width], in which device n holds a row of n + 1."""
    count = len(jax.devices())
    mesh = sharding.make_mesh(jax.devices(), 1, count, 1)
    rows = np.broadcast_to(np.arange(1, count + 1, dtype=np.float32)[:, None], (count, width))
    where = NamedSharding(mesh, PartitionSpec(sharding.ROWS))
    return jax.make_array_from_callback(rows.shape, where, rows.__getitem__)
