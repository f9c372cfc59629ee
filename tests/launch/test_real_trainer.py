"""tpu.sh with the real trainer: two workers on loopback, each running the code shipped to it."""

import json
import shutil
import socket

import pytest

from tests.launch.sandbox import REPOSITORY, finish, python_command, wait_until

STEPS = 30
OVERRIDES = [
    f"--config.steps={STEPS}",
    "--config.rollout.groups=4",
    "--config.rollout.group_size=4",
    "--config.checkpoint.every=2",
    "--config.eval.tasks=4",
    "--config.population.opponents=conservative=0.3,aggressive=0.7",
    "--config.eval.opponents=('equilibrium', \"random\")",
]
# Whatever worker.sh does, the real trainer starts only if it is to stay on this machine.
TRAINER = f"""
case "$*" in
  *--tpu-pod*) ;;
  *--coordinator=127.0.0.1:*) exec {python_command("-m", "mage_jax")} "$@" ;;
esac
echo "Refusing to look for other hosts." && exit 99"""


@pytest.mark.slow
def test_a_two_worker_job_survives_a_preemption_and_repeated_commands(cloud):
    for package in ("mage_jax", "configs"):
        shutil.copytree(REPOSITORY / package, cloud.checkout / package)
    cloud.stand_in("trainer", TRAINER)
    cloud.stand_in("sleep", f"exec {shutil.which('sleep')} 1")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cloud.gcloud.coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    cloud.gcloud.ssh_copies = 2
    cloud.create("--spot", "--queued")

    output = finish(cloud.watch("--config.rollout.group_sise=4"), code=2, seconds=300)
    assert "Did you mean 'rollout.group_size'?" in output

    def rows():
        path = cloud.workdir / "metrics.jsonl"
        return path.read_text().splitlines() if path.exists() else []

    watcher = cloud.watch(*OVERRIDES)
    wait_until(lambda: len(rows()) >= 7 or watcher.poll() is not None, seconds=900)
    assert watcher.poll() is None, finish(watcher)
    cloud.gcloud.preempt("pod")
    before = rows()
    assert len(before) < STEPS
    finish(watcher, seconds=900)

    assert len(cloud.calls("create")) == 2
    assert [json.loads(row)["step"] for row in rows()] == list(range(1, STEPS + 1))
    assert rows()[:4] == before[:4]  # Rows hold timings, so these steps were not taken again.
    config = json.loads((cloud.workdir / "config.json").read_text())["config"]
    assert config["population"]["opponents"] == ["conservative=0.3", "aggressive=0.7"]
    assert config["eval"]["opponents"] == ["equilibrium", "random"]

    output = finish(cloud.watch(*OVERRIDES, "--config.model.lora_rank=2"), code=2, seconds=300)
    assert "model.lora_rank was 0 and is now 2" in output
