"""Reading a run that keeps replacing its only checkpoint."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from mage_jax import RunError
from mage_jax.config.settings import Settings
from mage_jax.population.pool import Population
from mage_jax.workdir.checkpoints import CheckpointStore, read_weights, saved_steps
from mage_jax.workdir.layout import Workdir


@pytest.fixture
def take_step(tmp_path):
    """Saves the next step of a run in `tmp_path`, whose weights all equal its number."""
    workdir, steps = Workdir(tmp_path), itertools.count(1)
    workdir.write_settings(Settings())

    def take():
        weights = dict.fromkeys("abc", jax.device_put(np.full(4, step := next(steps), np.float32)))
        store.save(step, {"trained": weights}, Population().to_json())
        store.wait()

    with contextlib.closing(CheckpointStore(workdir.checkpoints, keep=1)) as store:
        take()
        yield take


def step_read(folder):
    where = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    layout = dict.fromkeys("abc", jax.ShapeDtypeStruct((4,), np.float32, sharding=where))
    (step,) = np.unique(jax.tree.leaves(read_weights(Workdir(folder), layout)[0]))
    return step


def overtake(monkeypatch, take_step, times):
    """Has the run take a step just before each of so many reads."""
    pending = [take_step] * times

    def late(*arguments, restore=CheckpointStore.restore):
        if pending:
            pending.pop()()
        return restore(*arguments)

    monkeypatch.setattr(CheckpointStore, "restore", late)


def test_a_checkpoint_that_goes_during_a_read_gives_way_to_the_newest(
    tmp_path, take_step, monkeypatch
):
    overtake(monkeypatch, take_step, times=2)
    assert step_read(tmp_path) == 3


def test_a_listing_that_misses_both_the_old_and_the_new_is_made_again(
    tmp_path, take_step, monkeypatch
):
    def between_two(store):
        monkeypatch.undo()
        take_step()
        return []

    monkeypatch.setattr(CheckpointStore, "steps", between_two)
    assert saved_steps(Workdir(tmp_path).checkpoints) == [2]


def test_a_reader_that_never_catches_up_says_what_to_change(tmp_path, take_step, monkeypatch):
    monkeypatch.setattr("mage_jax.workdir.checkpoints._TRIES", 2)
    overtake(monkeypatch, take_step, times=2)
    with pytest.raises(RunError, match=r"higher checkpoint\.keep"):
        step_read(tmp_path)


@pytest.mark.slow
def test_every_read_beside_a_real_writer_gives_one_whole_step(tmp_path, take_step):
    with ThreadPoolExecutor(1) as thread:
        writing, steps = thread.submit(lambda: [take_step() for _ in range(60)]), []
        while not writing.done():
            steps.append(step_read(tmp_path))
        writing.result()
    assert steps == sorted(steps) and step_read(tmp_path) == 61
