"""Measures how the cost of a step of `kuhn_history` grows with the episodes of a meta-episode.

python -m benchmarks.long_episodes

Memory overflows the prompt from about the seventh episode on. Time is the CPU time of the learner
and its game worker, once everything is compiled. Memory is the learner's peak in Python objects and
NumPy arrays; what the device holds does not depend on the episodes. A machine's speed drifts, so
ten short steps and one long one take turns.
"""

import argparse
import contextlib
import functools
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import mage_jax
from mage_jax.session.run import open_run
from mage_jax.session.session import open_session
from mage_jax.training import Step, take_step


def _cpu_seconds() -> float:
    learner = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (learner, *learner.children()))


@contextlib.contextmanager
def _stepping(episodes: int, groups: int) -> Iterator[Callable[[], Step]]:
    """A function that takes a step of a new run, with its transcript."""
    config = mage_jax.get_config("kuhn_history")
    config.rollout.update(episodes=episodes, groups=groups)
    config.rollout.update(prompt_tokens=60, response_tokens=4)  # A window of the latest episodes.
    config.learner.row_tokens = 128
    config.optimizer.learning_rate = 0.0  # Every step then has the same kind of play.
    config.transcripts.every = 1
    with (
        tempfile.TemporaryDirectory() as folder,
        open_run(open_session(config, folder, "train")) as run,
    ):
        take_step(run)
        yield functools.partial(take_step, run)


def _seconds(step: Callable[[], Step], count: int) -> float:
    started = _cpu_seconds()
    for _ in range(count):
        step()
    return (_cpu_seconds() - started) / count


def _megabytes_and_tokens(step: Callable[[], Step]) -> tuple[float, float]:
    tracemalloc.start()
    packed = step().metrics["tokens/packed"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6, packed


def measure(episodes: int, groups: int, repeats: int = 3) -> np.ndarray:
    """A step's seconds, megabytes and packed tokens [2, 3], with `episodes` and ten times those."""
    with _stepping(episodes, groups) as short, _stepping(10 * episodes, groups) as long:
        sizes = [_megabytes_and_tokens(step) for step in (short, long)]
        times = [(_seconds(short, 10), _seconds(long, 1)) for _ in range(repeats)]
    return np.column_stack([np.median(times, axis=0), sizes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1)
    groups = parser.parse_args().groups
    for episodes in (20, 100):
        short, long = measure(episodes, groups)
        for count, costs in ((episodes, short), (10 * episodes, long)):
            print("{} episodes: {:.2f} s, {:.1f} MB, {:.0f} packed tokens".format(count, *costs))
        print("  {:.1f}, {:.1f} and {:.1f} times as much".format(*long / short), flush=True)


if __name__ == "__main__":
    main()
