"""Many users at once, on a server that is killed again and again."""

import contextlib
import http.client
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serving.clients import Server, said

USERS, KILLS, SECONDS_A_LIFE = 64, 20, 30


def visit_until_killed(server, user, numbers, acknowledged):
    """Each user's texts hold their name, and a number that they use only once."""
    with contextlib.suppress(OSError, http.client.HTTPException, ValueError):
        for number in numbers:
            if len(acknowledged) >= 20:  # So that what is stored stops growing.
                check(server, user, acknowledged)
                acknowledged.clear()
                server.send("DELETE", f"/users/{user}/memory")
            body = {"messages": said(f"{user} {number}"), "max_tokens": 4}
            assert server.send("POST", f"/users/{user}/v1/chat/completions", body)[0] == 200
            server.feedback(user, f"{user} {number}")
            acknowledged.append(number)
            time.sleep(random.random())


def check(server, user, acknowledged):
    episodes = [events for events, _ in server.memory(user)]
    for events in episodes:
        own = [event for event in events if event.startswith(("User: ", "Feedback: "))]
        assert all(event.split()[1] == user for event in own)
        assert own[-2].removeprefix("User") == events[-1].removeprefix("Feedback")
    stored = [int(events[-1].split()[2]) for events in episodes]
    assert stored == sorted(set(stored)) and set(acknowledged) <= set(stored)


@contextlib.contextmanager
def under_load(run, folder, users):
    """A server that all `users` visit, once what they have stored is checked. It ends killed."""
    flags = ("--config.rollout.memory=history",)
    with Server(run, folder / "users.sqlite", *flags) as server, ThreadPoolExecutor(USERS) as pool:
        for user, (_, acknowledged) in users.items():
            check(server, user, acknowledged)
        visits = [
            pool.submit(visit_until_killed, server, name, *own) for name, own in users.items()
        ]
        try:
            yield server
        finally:
            server.popen.kill()
        for visit in visits:
            visit.result()


@pytest.fixture
def users():
    return {f"u{number}": (itertools.count(), []) for number in range(USERS)}


@pytest.mark.slow
def test_no_acknowledged_feedback_is_lost_and_no_memory_is_mixed_up(run, tmp_path, users):
    rng = random.Random(0)
    for life in [SECONDS_A_LIFE] * KILLS + [0]:
        with under_load(run, tmp_path, users):
            time.sleep(life * rng.uniform(0.8, 1.2))
    assert sum(next(numbers) for numbers, _ in users.values()) > 2 * KILLS * USERS


@pytest.mark.slow
def test_the_servers_own_memory_is_flat_once_its_programs_are_compiled(run, tmp_path, users):
    sizes = []
    with under_load(run, tmp_path, users) as server:
        for _ in range(10):
            time.sleep(30)
            sizes.append(psutil.Process(server.popen.pid).memory_info().rss // 2**20)
    print(f"MiB: {sizes}, over {sum(next(numbers) for numbers, _ in users.values())} episodes.")
    assert sizes[-1] < 1.05 * sizes[4]
