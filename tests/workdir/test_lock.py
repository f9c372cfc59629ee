import threading
from unittest import mock

import pytest
from etils import epath

from mage_jax import UserError
from mage_jax.workdir import storage
from tests.commands import wait_until
from tests.workdir.bucket import as_bucket

LEASE = 0.06


@pytest.fixture
def disk(tmp_path):
    return epath.Path(tmp_path)


@pytest.fixture
def bucket(tmp_path):
    with as_bucket(tmp_path, LEASE):
        yield epath.Path(tmp_path)


def seconds_to_take(folder, meanwhile=lambda: None):
    """How long taking the lock asks to wait. `meanwhile` happens in place of each wait."""
    with mock.patch.object(storage, "time") as clock:
        clock.sleep.side_effect = lambda seconds: meanwhile()
        with storage.locked(folder, "next"):
            assert storage.holder(folder) == "next"
    return sum(call.args[0] for call in clock.sleep.call_args_list)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_live_holder_keeps_others_out_until_it_lets_go(place, request):
    def wait_for_a_renewal():
        lease = storage.read(folder / storage.LOCK_FILE)
        wait_until(lambda: storage.read(folder / storage.LOCK_FILE) != lease)

    folder = request.getfixturevalue(place)
    with storage.locked(folder, "first"):
        with pytest.raises(UserError, match="Another run is using"):
            seconds_to_take(folder, wait_for_a_renewal)
        assert storage.holder(folder) == "first"
    assert seconds_to_take(folder) < LEASE


def test_a_dead_runs_lock_on_a_disk_blocks_nothing(disk):
    (disk / storage.LOCK_FILE).write_text("a-longer-token-of-a-dead-run")
    assert seconds_to_take(disk) == 0


def test_a_dead_runs_lease_expires(bucket):
    (bucket / storage.LOCK_FILE).write_text("dead 17")
    assert seconds_to_take(bucket) >= LEASE


def test_of_two_runs_that_start_together_the_earlier_writer_gives_way(bucket):
    with pytest.raises(UserError, match="Another run is using"):
        seconds_to_take(bucket, lambda: storage.write(bucket / storage.LOCK_FILE, "rival"))
    assert storage.holder(bucket) == "rival"


def test_a_run_that_stalled_past_its_lease_leaves_the_next_holders_alone(bucket):
    woken = threading.Event()

    def stall(seconds):
        """Stands for the wait between renewals: the first is long, and the second is the last."""
        late = not waits
        waits.append(woken.wait())
        return not late

    waits, stalling = [], mock.Mock(Thread=threading.Thread, Event=lambda: mock.Mock(wait=stall))
    with mock.patch.object(storage, "threading", stalling), storage.locked(bucket, "stalled"):
        storage.write(bucket / storage.LOCK_FILE, "successor 3")
        woken.set()
    assert len(waits) == 2 and storage.read(bucket / storage.LOCK_FILE) == "successor 3"


class HttpError(Exception):
    """Like gcsfs's, it is no `OSError`."""


def test_a_lease_is_still_renewed_after_the_bucket_fails(bucket):
    def flaky(path, data):
        if failures:
            raise failures.pop()
        return write(path, data)

    failures, write = [], type(bucket).write_bytes
    with mock.patch.object(type(bucket), "write_bytes", flaky), storage.locked(bucket, "run"):
        failures += [HttpError(503), HttpError(429)]
        wait_until(lambda: not failures, seconds=60)
        lease = storage.read(bucket / storage.LOCK_FILE)
        wait_until(lambda: storage.read(bucket / storage.LOCK_FILE) != lease, seconds=60)


def test_a_buckets_own_error_names_the_file(bucket):
    failing = mock.patch.object(type(bucket), "read_bytes", side_effect=HttpError(503))
    with failing, pytest.raises(OSError, match=r"Cannot reach .*\.lock: HttpError: 503"):
        storage.check_held(bucket, "run")
