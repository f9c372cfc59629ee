"""What `tpu.sh run --watch` does about each way in which a job can end."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.launch import gcloud
from tests.launch.sandbox import finish, wait_until


def watched(cloud, *flags):
    """A watcher of a job that is running on a new Spot slice."""
    cloud.create("--spot", *flags)
    watcher = cloud.watch()
    cloud.starts(2)
    cloud.await_polls()
    return watcher


@pytest.mark.parametrize("flags", [[], ["--queued", "--", "--description=a b"]])
def test_a_preempted_slice_is_replaced_and_the_same_code_resumes(cloud, flags):
    watcher = watched(cloud, *flags)
    (cloud.checkout / "edited since.py").touch()
    cloud.gcloud.failures["create"] = 1
    cloud.gcloud.config = {"compute/zone": "other", "project": "other"}
    cloud.gcloud.preempt("pod")
    first, _, resumed, _ = cloud.starts(4)
    cloud.end(0)
    assert "The job finished" in finish(watcher)

    assert resumed["arguments"][-2:] == first["arguments"][-2:]
    assert not Path(resumed["folder"], "edited since.py").exists()
    created = cloud.calls("create")
    assert created == [created[0]] * 3
    assert len(cloud.calls("delete")) == 1
    assert len(cloud.examinations()) == 4  # The new slice is checked too.


def test_a_slice_that_fails_doctor_trains_nothing(cloud):
    cloud.create()
    (cloud.workdir / "sick").touch()
    assert "These checks failed: kernels." in finish(cloud.watch(), code=1)
    assert cloud.starts() == []


@pytest.mark.parametrize(
    ("code", "flags", "deleted"), [(0, ["--queued"], True), (1, [], True), (2, [], False)]
)
def test_the_slice_is_deleted_on_request_unless_the_job_was_refused(cloud, code, flags, deleted):
    cloud.create(*flags)
    cloud.end(code)
    output = finish(cloud.watch(how="--delete"), code=code)
    assert code == 0 or f"exits with {code}" in output  # The log is read while it still exists.
    assert (cloud.gcloud.nodes == cloud.gcloud.requests == {}) == deleted
    assert ("is billed until" in output) != deleted


def test_a_preemption_during_the_launch_is_survived(cloud):
    cloud.create("--spot")
    cloud.gcloud.preempt_at = "scp"
    cloud.end(0)
    finish(cloud.watch())
    assert (len(cloud.starts()), len(cloud.calls("create"))) == (2, 2)


def test_a_failed_install_is_tried_three_times_and_starts_no_worker(cloud):
    cloud.create()
    cloud.stand_in("uv", "echo no such package; exit 1")
    assert "no such package" in finish(cloud.watch(), code=1)
    assert (len(cloud.starts()), len(cloud.calls("scp"))) == (0, 3)


def test_a_crash_shows_the_log_and_frees_the_chips_but_keeps_the_slice(cloud):
    watcher = watched(cloud)
    cloud.end(1, hosts=[1])
    output = finish(watcher, code=1)
    assert "[1] host 1 exits with 1" in output
    assert "state=running" not in cloud.tpu("status", "pod")
    assert (len(cloud.starts()), cloud.calls("delete")) == (2, [])


def test_the_log_shown_is_that_of_the_first_worker_to_fail(cloud):
    watcher = watched(cloud)
    cloud.gcloud.failures["ssh"] = 10**6
    for host, code in [(1, 2), (0, 1)]:
        cloud.end(code, hosts=[host])
        wait_until(lambda host=host: cloud.has_ended(host))
    cloud.gcloud.failures.clear()
    assert "failed on worker 1 with exit code 2" in finish(watcher, code=2)


def test_a_failure_just_ahead_of_a_preemption_is_no_crash(cloud):
    cloud.create("--spot")
    cloud.stand_in("sleep", '[ "$1" = 0.1 ] || kill -STOP $PPID')  # One poll at a time.
    watcher = cloud.watch()
    assert os.WIFSTOPPED(os.waitpid(watcher.pid, os.WUNTRACED)[1])
    cloud.end(1)
    wait_until(lambda: cloud.has_ended(0) and cloud.has_ended(1))
    watcher.send_signal(signal.SIGCONT)
    assert os.WIFSTOPPED(os.waitpid(watcher.pid, os.WUNTRACED)[1])

    cloud.gcloud.preempt("pod")
    cloud.stand_in("sleep", "")
    cloud.end(0)
    watcher.send_signal(signal.SIGCONT)
    assert "The job finished" in finish(watcher)


def test_restarts_on_one_slice_are_limited(cloud):
    cloud.tpu("create", "pod", "--type=v6e-8")
    cloud.stand_in("trainer", "exit 143")
    assert finish(cloud.watch(), code=1).count("Resuming") == 5


def test_silence_from_the_cloud_is_not_a_preemption(cloud):
    watcher = watched(cloud)
    cloud.gcloud.failures.update(describe=2, ssh=2)
    cloud.await_polls(3)
    cloud.end(0)
    assert "Not every worker answers" in finish(watcher)
    assert (len(cloud.starts()), cloud.calls("delete")) == (2, [])


@pytest.mark.parametrize("cause", ["reboot", "signal"])
def test_an_interrupted_job_resumes_on_the_same_slice(cloud, cause):
    watcher = watched(cloud)
    if cause == "reboot":
        cloud.gcloud.failures["ssh"] = 10**6
        gcloud.kill_jobs(cloud.worker(1))
        cloud.end(1, hosts=[0])  # It has lost its peer.
        wait_until(lambda: cloud.has_ended(0))
        cloud.gcloud.failures.clear()
    else:
        os.kill(cloud.starts()[0]["pid"], signal.SIGTERM)
    cloud.starts(4)
    cloud.end(0)
    assert "Resuming" in finish(watcher)
    assert (cloud.calls("delete"), len(cloud.examinations())) == ([], 2)


def test_a_stopped_job_stays_stopped(cloud):
    watcher = watched(cloud)
    cloud.tpu("stop", "pod")
    assert "The job was stopped" in finish(watcher, code=143)
    assert len(cloud.starts()) == 2


@pytest.mark.parametrize("how", ["tpu.sh", "console", "console, queued"])
def test_a_slice_that_somebody_deleted_stays_deleted(cloud, how):
    watcher = watched(cloud, *(["--queued"] if "queued" in how else []))
    if how == "tpu.sh":
        cloud.tpu("delete", "pod")
    elif how == "console":
        del cloud.gcloud.nodes["pod"]
    else:
        cloud.gcloud.preempt("pod", by="USER")
    assert "Not creating it again" in finish(watcher, code=1)
    assert len(cloud.calls("create")) == 1


def test_a_slice_created_elsewhere_is_not_replaced(cloud):
    cloud.create("--spot")
    shutil.rmtree(cloud.home / ".local")
    cloud.gcloud.preempt("pod")
    assert "It is replaced only if" in finish(cloud.watch(), code=1)
    assert cloud.calls("delete") == []


def test_a_run_that_was_lost_with_its_disk_is_not_begun_again(cloud):
    cloud.tpu("create", "pod", "--type=v6e-8", "--spot")
    cloud.gcloud.preempt_at = "scp"
    assert "on its disk" in cloud.tpu("run", "pod", "--watch", "--", *cloud.training, code=1)
    assert cloud.calls("delete") == []


def test_ctrl_c_leaves_the_job_running_and_the_same_command_watches_it_again(cloud):
    watcher = watched(cloud)
    os.killpg(watcher.pid, signal.SIGINT)
    assert "The job goes on" in finish(watcher, code=130)
    assert "A job is running" in finish(cloud.watch("--config.seed=1"), code=2)

    watcher = cloud.watch()
    cloud.await_polls(2)
    cloud.end(0)
    assert "running already" in finish(watcher)
    assert len(cloud.starts()) == 2


def test_a_watcher_lets_go_when_another_job_takes_over(cloud):
    watcher = watched(cloud)
    watcher.send_signal(signal.SIGSTOP)  # As when a laptop sleeps.
    cloud.tpu("stop", "pod", "--force")
    cloud.launch("--config.seed=1")
    watcher.send_signal(signal.SIGCONT)
    assert "Another job" in finish(watcher, code=1)
