"""One very small run, and ways to run the command on it.

This file is also that run's config file. Tests that leave its model and sizes alone share its
compiled programs.
"""

import contextlib
import dataclasses
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from mage_jax import default_config
from mage_jax.cli import main

SMALL = f"--config={__file__}"
_DEADLINE_SECONDS = 600  # Only a hang should reach this, however busy the machine is.


def get_config():
    config = default_config()
    config.steps = 4
    config.population.opponents = ("conservative=0.3", "aggressive=0.3", "intermediate=0.4")
    config.model.tiny.update(layers=1, width=32, heads=2)
    config.rollout.update(groups=4, group_size=4, episodes=2, prompt_tokens=44, response_tokens=4)
    config.loss.kl_weight = 0.1
    config.optimizer.learning_rate = 1e-2
    config.learner.update(minibatch_turns=0, row_tokens=128, rows_per_device=4)
    config.sampler.update(rows=32, prefill_tokens=128, round_tokens=2)
    config.eval.tasks = 36
    config.eval.memory_control = False
    config.checkpoint.every = 2
    config.transcripts.every = 1
    return config


@dataclasses.dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    def succeeded(self):
        assert self.status == 0, self.stderr
        return self

    def json(self):
        return json.loads(self.succeeded().stdout)

    def refusal(self):
        """The message of a command that must have ended as it does on a user's mistake."""
        assert self.status == 2, self.stderr
        assert self.stdout == "" and "Traceback" not in self.stderr
        assert self.stderr.count("mage-jax: ") == 1, self.stderr
        return self.stderr.partition("mage-jax: ")[2].strip()


def only_devices(count):
    """A context in which a run sees just so many of this process's devices."""
    import jax

    visible = jax.devices()[:count]
    return mock.patch.multiple(jax, devices=lambda *_: visible, local_devices=lambda *_: visible)


def call(*arguments, devices=1):
    """Runs the command in this process, which saves importing JAX and tracing again."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        only_devices(devices),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        status = main.run([str(argument) for argument in arguments])
    return Result(status, stdout.getvalue(), stderr.getvalue())


class Process(contextlib.AbstractContextManager):
    """The command in a process of its own, which is killed on leaving the `with` block."""

    def __init__(self, *arguments, devices=1, cwd=None, env=None):
        self._streams = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, "-m", "mage_jax", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._streams[0],
            stderr=self._streams[1],
            cwd=cwd,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | (env or {}),
        )

    def wait_until(self, condition):
        """Returns once `condition()` holds, and fails if the process ends first."""

        def holds():
            ended = self.popen.poll() is not None
            return condition() or (ended and _fail(self.result()))

        wait_until(holds)

    def result(self):
        status = self.popen.wait(_DEADLINE_SECONDS)
        return Result(status, *(_so_far(stream).decode() for stream in self._streams))

    def stderr(self):
        """What has been written so far, which may end in mid-character."""
        return _so_far(self._streams[1]).decode(errors="replace")

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.wait()
        for stream in self._streams:
            stream.close()


def _so_far(stream):
    return os.pread(stream.fileno(), os.fstat(stream.fileno()).st_size, 0)


def _fail(result):
    raise AssertionError(f"The command ended early with status {result.status}:\n{result.stderr}")


def run(*arguments, **how):
    """Runs the command to its end in a fresh process."""
    with Process(*arguments, **how) as process:
        return process.result()


def host_flags(count):
    """For each of `count` hosts, the flags with which they meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        (f"--coordinator={address}", f"--hosts={count}", f"--host-id={host}")
        for host in range(count)
    ]


def is_running(pid):
    """False also for a process that has ended but that nobody has collected yet."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=_DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came to hold."
        time.sleep(0.01)


def read_lines(path):
    """The whole lines of a JSONL file, which may be missing or still growing."""
    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def train(workdir, *flags, **how):
    """Trains the small run in this process. Each flag is an override such as `steps=2`."""
    overrides = (f"--config.{flag}" for flag in flags)
    return call("train", SMALL, f"--workdir={workdir}", *overrides, **how)


def checkpoint_steps(workdir):
    return sorted(
        int(path.name) for path in Path(workdir).glob("checkpoints/*") if path.name.isdigit()
    )


def saved_arrays(workdir, step, store="checkpoints", items=("trained", "adam")):
    """The bytes of every weight and optimiser moment in a checkpoint, by name."""
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    reader, trees = ocp.PyTreeCheckpointer(), {}
    for item in items:
        path = Path(workdir, store, str(step), item)
        shapes = reader.metadata(path).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        trees[item] = reader.restore(path, restore_args=as_numpy)
    return {str(name): array.tobytes() for name, array in jax.tree.leaves_with_path(trees)}


def assert_same_run(one, other, items=("trained", "adam")):
    """Two finished runs agree bit for bit, timings aside."""
    assert untimed_metrics(one) == untimed_metrics(other) != []
    for pattern in ("evaluations.jsonl", "transcripts/*.jsonl"):
        files = [
            {path.name: path.read_text() for path in each.glob(pattern)} for each in (one, other)
        ]
        assert files[0] == files[1] != {}, pattern
    last = untimed_metrics(one)[-1]["step"]
    assert saved_arrays(one, last, items=items) == saved_arrays(other, last, items=items)


def contents(folder):
    """Every file and folder under `folder`, to show that a command left it alone."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def untimed_metrics(workdir):
    """What must be the same in two runs of one config."""
    return [
        {name: value for name, value in row.items() if not name.startswith(("time/", "speed/"))}
        for row in read_lines(Path(workdir, "metrics.jsonl"))
    ]
