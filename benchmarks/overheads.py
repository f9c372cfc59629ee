"""Start-up times, the use of decode slots, and how a step grows with groups and episodes.

python -m benchmarks.overheads
"""

import concurrent.futures
import dataclasses
import json
import multiprocessing
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import mage_jax
from mage_jax import training
from mage_jax.forest import Forest
from mage_jax.sampling.sampler import Sampler
from mage_jax.session.run import open_run
from mage_jax.session.session import open_session
from mage_jax.tokens.requests import Free, Request, SamplingOptions

_COMMAND = (sys.executable, "-m", "mage_jax")


def help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([*_COMMAND, "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


def first_step_seconds() -> float:
    """From the command until the first step of `kuhn_tiny` is complete."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [*_COMMAND, "train", "--config=kuhn_tiny", f"--workdir={folder}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
            next(line for line in run.stdout or () if line.startswith(b"step 1/"))
            run.kill()
            return time.perf_counter() - started


def decode_slot_share() -> float:
    """With the default sampler, and responses of 50 to 500 tokens."""
    config = mage_jax.default_config()
    config.population.opponents = ("random",)
    config.rollout.response_tokens = 500
    model, rng = open_session(config, None).weights, random.Random(0)
    unending = dataclasses.replace(model.placement.sampler, stop_tokens=())
    sampler = Sampler(unending, model.writable, model.codec)
    scheduler = sampler.serving({"agent": model.policy(model.untrained())}, SamplingOptions(1.0))
    limits = enumerate(rng.randint(50, 500) for _ in range(512))
    scheduler.complete([Request((1, 2), "agent", n, (Free(limit),)) for n, limit in limits])
    return scheduler.usage.used_slots / scheduler.usage.offered_slots


def step_cost(groups: int, episodes: int) -> dict[str, float]:
    """Of Kuhn poker. `multiplications` are those that the distinct tokens of a step require."""
    config = mage_jax.get_config("kuhn_history")
    config.rollout.memory = "both"
    config.rollout.update(groups=groups, episodes=episodes, prompt_tokens=12 + 16 * episodes)
    config.learner.row_tokens = 2 * config.rollout.prompt_tokens + 8
    config.transcripts.every = 0
    seconds = []
    with (
        tempfile.TemporaryDirectory() as folder,
        open_run(open_session(config, folder, "train")) as run,
    ):
        for _ in range(5):
            started = time.perf_counter()
            (examples,) = training.take_step(run).minibatches
            seconds.append(time.perf_counter() - started)
    forest, shape = Forest(), run.session.spec.architecture
    for context in sorted(example.context for example in examples):
        forest.add(context)
    attention = 2 * shape.layers * shape.width * sum(forest.depths)
    return {
        "distinct_tokens": len(forest),
        "multiplications": shape.layer_parameters * len(forest) + attention,
        "seconds": min(seconds),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def main() -> None:
    def show(name: str, value: object) -> None:
        print(f"{name}: {json.dumps(value)}", flush=True)

    show("--help, seconds", statistics.median(help_seconds() for _ in range(5)))
    first_step_seconds()  # Fills the compilation cache.
    show("Warm start, seconds", statistics.median(first_step_seconds() for _ in range(3)))
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        show("Share of decode slots in use", fresh.submit(decode_slot_share).result())
        for sizes in ((16, 3), (160, 3), (16, 30)):
            show("{} groups, {} episodes".format(*sizes), fresh.submit(step_cost, *sizes).result())


if __name__ == "__main__":
    main()
