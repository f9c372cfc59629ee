"""A league run that is killed again and again ends exactly where an unbroken one does."""

import random
import re
import time

import psutil
import pytest

from tests.commands import (
    Process,
    assert_same_run,
    checkpoint_steps,
    is_running,
    run,
    saved_arrays,
    untimed_metrics,
    wait_until,
)

KILLS, STEPS = 30, 100
# Saves, snapshots, evictions and evaluations come often, so that kills land in them.
FLAGS = (
    *(f"steps={STEPS}", "rollout.groups=8", "checkpoint.every=2", "transcripts.every=3"),
    *("population.snapshot_every=3", "population.capacity=4"),
    *("eval.every=10", "eval.tasks=8", "eval.opponents=()"),
)
COMMAND = ("train", "--config=kuhn_league", *(f"--config.{flag}" for flag in FLAGS))


def kill_at_random(workdir, rng):
    """One moment in five is before the first step, and one victim in four is the game worker."""
    with Process(*COMMAND, f"--workdir={workdir}") as process:
        learner = psutil.Process(process.popen.pid)
        process.wait_until(learner.children)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, 3))
        else:
            process.wait_until(lambda: len(steps_taken(process)) >= 1)
            started, wanted = time.monotonic(), rng.randint(1, 2)
            process.wait_until(lambda: len(steps_taken(process)) > wanted)
            time.sleep(rng.uniform(0, min(0.3, time.monotonic() - started)))
        (game_host,) = learner.children()
        if rng.random() < 0.25:
            game_host.kill()
            result = process.result()
            assert result.status == 1 and "The game worker died" in result.stderr
        else:
            learner.kill()
            assert process.result().status == -9
    wait_until(lambda: not is_running(game_host.pid), seconds=30)


def steps_taken(process):
    return re.findall(r"^step \d+/", process.stderr(), re.MULTILINE)


@pytest.mark.slow
def test_thirty_kills_change_nothing(tmp_path):
    killed, unbroken, rng = tmp_path / "killed", tmp_path / "unbroken", random.Random(0)
    saved = []
    for _ in range(KILLS):
        kill_at_random(killed, rng)
        saved.append(max(checkpoint_steps(killed), default=0))
    print(f"The newest checkpoint after each kill: {saved}")
    assert saved == sorted(saved) and len(set(saved)) > KILLS // 3

    for workdir in (killed, unbroken):
        run(*COMMAND, f"--workdir={workdir}").succeeded()
    assert_same_run(killed, unbroken)
    assert any("opponent/snapshot" in name for name in untimed_metrics(killed)[-1])
    assert snapshots(killed) == snapshots(unbroken) != {}


def snapshots(workdir):
    steps = [path.name for path in (workdir / "population").iterdir()]
    return {step: saved_arrays(workdir, step, "population", ["trained"]) for step in steps}
