"""Measures how the cost of a step of `kuhn_history` grows with the episodes of a meta-episode.

python -m benchmarks.long_episodes

Memory overflows the prompt from about the seventh episode on. Time is the CPU time of the learner
and its game worker, once everything is compiled. Memory is the learner's peak in Python objects and
NumPy arrays; what the device holds does not depend on the episodes.
"""

import argparse
import tempfile
import tracemalloc

import psutil

import mage_jax
from mage_jax.session.opening import open_session
from mage_jax.session.run import open_run
from mage_jax.training import take_step


def _cpu_seconds() -> float:
    learner = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (learner, *learner.children()))


def measure(episodes: int, groups: int) -> tuple[float, float, float]:
    """The seconds, megabytes and packed tokens of a step, with its transcript."""
    config = mage_jax.get_config("kuhn_history")
    config.rollout.update(episodes=episodes, groups=groups)
    config.optimizer.learning_rate = 0.0  # Every step then has the same kind of play.
    config.transcripts.every = 1
    with (
        tempfile.TemporaryDirectory() as folder,
        open_run(open_session(config, folder, "train")) as run,
    ):
        take_step(run)
        times = []
        for _ in range(max(1, 400 // episodes)):
            started = _cpu_seconds()
            packed = take_step(run).metrics["tokens/packed"]
            times.append(_cpu_seconds() - started)
        tracemalloc.start()
        take_step(run)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return min(times), peak / 1e6, packed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1)
    groups = parser.parse_args().groups
    for episodes in (20, 200, 100, 1000):
        seconds, megabytes, packed = measure(episodes, groups)
        print(f"{episodes} episodes: {seconds:.2f} s, {megabytes:.1f} MB, {packed} packed tokens")


if __name__ == "__main__":
    main()
