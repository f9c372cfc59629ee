"""Whatever ends a run, short of a kill or a failure inside the update, its last step is saved."""

import os
import signal
import subprocess
import sys

import jax
import psutil
import pytest

from mage_jax import tracking
from mage_jax.learning import update
from mage_jax.learning.learner import Learner
from mage_jax.session.logger import RunLogger
from tests.commands import (
    SMALL,
    assert_same_run,
    checkpoint_steps,
    train,
    untimed_metrics,
    wait_until,
)
from tests.test_training import before_call

FLAGS = ("steps=3", "checkpoint.every=100")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    train(workdir, *FLAGS).succeeded()
    return workdir


def fail():
    raise OSError("It broke.")


def kill_the_game_worker():
    for child in psutil.Process().children():
        if "rollout.worker" in " ".join(child.cmdline()):
            child.kill()


def hang_up():
    """As a terminal does when it closes, to every process of the job."""
    for process in (psutil.Process(), *psutil.Process().children()):
        if process.pid == os.getpid() or "rollout.worker" in " ".join(process.cmdline()):
            process.send_signal(signal.SIGHUP)


@pytest.fixture
def without_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.usefixtures("without_nohup")
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        pytest.param((Learner, "learn", 2, kill_the_game_worker), 1, id="the game dies"),
        pytest.param((RunLogger, "write_transcripts", 3, fail), 1, id="before the update"),
        pytest.param((tracking, "_scores", 2, fail), 1, id="after the update"),
        pytest.param((Learner, "learn", 2, hang_up), 129, id="the terminal closes"),
    ],
)
def test_the_last_whole_step_is_saved_and_resumes_exactly(unbroken, tmp_path, fault, status):
    with before_call(*fault):
        ended = train(tmp_path, *FLAGS)
    assert ended.status == status and "Stopped after step 2." in ended.stderr
    assert checkpoint_steps(tmp_path) == [2]
    train(tmp_path, *FLAGS).succeeded()
    assert_same_run(tmp_path, unbroken)


def test_half_an_update_is_never_saved(tmp_path):
    train(tmp_path, "steps=1").succeeded()
    updates = []

    def count_then_fail(*arguments, real=update.update):
        updates.append(len(untimed_metrics(tmp_path)))
        return fail() if updates.count(2) == 2 else real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(update, "update", count_then_fail)
        assert train(tmp_path, *FLAGS, "learner.minibatch_turns=32").status == 1
    assert len(untimed_metrics(tmp_path)) == 2 and checkpoint_steps(tmp_path) == [1]


def test_weights_that_cannot_play_never_replace_the_last_checkpoint(tmp_path, monkeypatch):
    def diverge(learner, *arguments, learn=Learner.learn):
        row = learn(learner, *arguments)
        trained = jax.tree.map(lambda weight: weight * float("nan"), learner.state.trained)
        learner.state = learner.state.replace(trained=trained)
        return row

    train(tmp_path, "steps=1").succeeded()
    monkeypatch.setattr(Learner, "learn", diverge)
    assert "not finite" in train(tmp_path, *FLAGS, "checkpoint.keep=1").stderr
    assert checkpoint_steps(tmp_path) == [1]


@pytest.mark.slow
def test_a_failure_during_a_warm_start_saves_its_last_step(tmp_path):
    with before_call(Learner, "learn", 3, fail):
        ended = train(tmp_path, *FLAGS, "warm_start.steps=5", "warm_start.batch=4")
    assert "Stopped after step 2 of the warm start." in ended.stderr
    assert [path.name for path in (tmp_path / "warm_start").iterdir()] == ["2"]


@pytest.mark.slow
def test_ctrl_c_through_tee_saves_the_last_step(tmp_path):
    """`tee` ends first, and the run takes a step with nobody to read its progress."""
    command = [sys.executable, "-m", "mage_jax", "train", SMALL, f"--workdir={tmp_path}"]
    command += ["--config.steps=100000", "--config.checkpoint.every=100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert any(line.startswith(b"step 1/") for line in process.stdout)
            process.stdout.close()
            later = len(untimed_metrics(tmp_path)) + 2
            wait_until(lambda: process.poll() or len(untimed_metrics(tmp_path)) >= later)
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        finally:
            process.kill()
    assert checkpoint_steps(tmp_path) == [len(untimed_metrics(tmp_path))]
