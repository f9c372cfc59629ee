"""A run that is killed again and again ends exactly where an unbroken one does.

It has a warm start, guided text, lookahead, a mixture of games and snapshots.
"""

import random
import re
import time

import psutil
import pytest

from tests import commands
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

KILLS, STEPS, WARM_STEPS = 30, 70, 16
COMMAND = ("train", f"--config={__file__}")


def get_config():
    """Saves, snapshots, evictions and evaluations come often, so that kills land in them."""
    config = commands.get_config()
    config.steps = STEPS
    config.warm_start.update(steps=WARM_STEPS, batch=16, learning_rate=1e-2)
    config.rollout.update(constrained=False, guided=True, prompt_tokens=100, response_tokens=12)
    config.rollout.lookahead = 1
    config.game.mixture = {"arms": {"name": "bandit", "weight": 0.5}}
    config.population.opponents = (*config.population.opponents, "snapshots=1")
    config.population.update(snapshot_every=3, capacity=4)
    config.sampler.rows = 16
    config.optimizer.learning_rate = 1e-3
    config.transcripts.every = 3
    config.eval.update(every=10, tasks=4)
    return config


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
    return re.findall(r"^(?:step|warm start) \d+/", process.stderr(), re.MULTILINE)


@pytest.mark.slow
def test_thirty_kills_change_nothing(tmp_path):
    killed, unbroken, rng = tmp_path / "killed", tmp_path / "unbroken", random.Random(0)
    saved = []
    for _ in range(KILLS):
        kill_at_random(killed, rng)
        saved.append(max(checkpoint_steps(killed), default=0))
    print(f"The newest checkpoint after each kill: {saved}")
    assert saved == sorted(saved) and len(set(saved)) > KILLS // 3
    assert saved.count(0) > 1, "No kill fell in the warm start."

    for workdir in (killed, unbroken):
        run(*COMMAND, f"--workdir={workdir}").succeeded()
    assert_same_run(killed, unbroken)
    rows = untimed_metrics(killed)
    assert any(row["staleness"] for row in rows)
    for kind in ("opponent/snapshot", "game/arms/"):
        assert any(name.startswith(kind) for row in rows for name in row)
    assert snapshots(killed) == snapshots(unbroken) != {}


def snapshots(workdir):
    steps = [path.name for path in (workdir / "population").iterdir()]
    return {step: saved_arrays(workdir, step, "population", ["trained"]) for step in steps}
