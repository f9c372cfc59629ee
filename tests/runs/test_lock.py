import time

import pytest
from etils import epath

from mage_jax import UserError
from mage_jax.runs import lock, storage
from tests.runs.bucket import as_bucket

LEASE = 1.5


@pytest.fixture
def disk(tmp_path):
    return epath.Path(tmp_path)


@pytest.fixture
def bucket(tmp_path):
    with as_bucket(tmp_path, LEASE):
        yield epath.Path(tmp_path)


def seconds_to_take(folder):
    started = time.monotonic()
    with lock.locked(folder, "next"):
        assert lock.holder(folder) == "next"
        return time.monotonic() - started


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_live_holder_keeps_others_out_until_it_lets_go(place, request):
    folder = request.getfixturevalue(place)
    with lock.locked(folder, "first"):
        with pytest.raises(UserError, match="Another run is using"):
            seconds_to_take(folder)
        assert lock.holder(folder) == "first"
    assert seconds_to_take(folder) < LEASE


def test_a_dead_runs_lock_on_a_disk_blocks_nothing(disk):
    (disk / lock.LOCK_FILE).write_text("a-longer-token-of-a-dead-run")
    assert seconds_to_take(disk) < LEASE


def test_a_dead_runs_lease_expires(bucket):
    (bucket / lock.LOCK_FILE).write_text("dead 17")
    assert seconds_to_take(bucket) >= LEASE


def test_of_two_runs_that_start_together_the_earlier_writer_gives_way(bucket, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: storage.write(bucket / lock.LOCK_FILE, "rival"))
    with pytest.raises(UserError, match="Another run is using"):
        seconds_to_take(bucket)
    assert lock.holder(bucket) == "rival"


def test_a_run_that_stalled_past_its_lease_leaves_the_next_holders_alone(bucket):
    with lock.locked(bucket, "stalled"):
        storage.write(bucket / lock.LOCK_FILE, "successor 3")
        time.sleep(LEASE / 2)
    assert lock.holder(bucket) == "successor"
