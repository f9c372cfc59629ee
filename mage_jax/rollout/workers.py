"""Starts the game workers and plays matchups through them and a sampler, in rounds."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Protocol

from mage_jax.config.settings import ApiSettings
from mage_jax.errors import RunError
from mage_jax.rollout.endpoints import Endpoints
from mage_jax.rollout.lookahead import Answer, HeadStart, Lookahead
from mage_jax.rollout.records import Matchup, MetaEpisode
from mage_jax.rollout.worker import Delivery, Reply, WorkerSetup
from mage_jax.tokens.requests import Request, Response


class Sampling(Protocol):
    """What the games need of a sampler."""

    def round(self, requests: Mapping[int, Request]) -> Mapping[int, Response]:
        """Takes the new requests, works for a round, and returns the responses that it finished."""

    def begun(self) -> Mapping[int, Response]:
        """What has been drawn so far for each request that has no response yet."""


class _WorkerProcess:
    """A fresh interpreter: `multiprocessing` would import the caller's script, and JAX with it."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._timeout = setup.game.timeout
        ours, theirs = socket.socketpair()
        with theirs:
            program = f"from mage_jax.rollout.worker import serve; serve({theirs.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],  # -P: only our own import path.
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a game prints must not end up in our JSON.
                # A game that iterates over a set must play the same after a resume.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
        self._connection = Connection(ours.detach())
        self.send(setup)

    def send(self, message: WorkerSetup | Delivery) -> None:
        with contextlib.suppress(OSError):  # The next `receive` reports a dead worker.
            self._connection.send(message)

    def receive(self) -> Reply:
        try:
            if not self._connection.poll(self._timeout):
                raise RunError(
                    f"The game worker has been silent for {self._timeout:g} seconds. If the game is"
                    " only slow, raise game.timeout or game.processes."
                )
            reply = self._connection.recv()
        except (EOFError, OSError) as error:
            raise RunError(f"The game worker died with status {self.process.wait()}.") from error
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()


class GameWorkers:
    """This machine's game-worker processes.

    Attributes:
      seconds_waited: The time that the latest `play` spent on talking to them.
      endpoints: Answers the requests that are not for the sampler.
    """

    def __init__(self, setup: WorkerSetup, api: ApiSettings | None = None) -> None:
        self.seconds_waited = 0.0
        self.endpoints = Endpoints(api or ApiSettings())
        self._workers = [_WorkerProcess(setup) for _ in range(setup.game.processes)]
        self._owners: dict[int, int] = {}  # The worker of each meta-episode that has started.

    def play(
        self,
        matchups: Sequence[Matchup],
        sampler: Sampling,
        stopping: Callable[[], bool] = lambda: False,
        ahead: Lookahead | None = None,
    ) -> list[MetaEpisode] | None:
        """Plays every matchup, or returns None once `stopping`, after which no more can be played.

        Two deliveries are always under way, so the responses of round r come back as requests in
        round r + 2, and the games run while the sampler works. Nothing depends on the clock or on
        the number of processes.

        Args:
          ahead: Later steps' matchups, which fill the sampler and are left unfinished.
        """
        ahead, self.seconds_waited, self._owners = ahead or Lookahead(), 0.0, {}
        # Meta-episodes in one seat tend to ask alike at each round, which takes fewer calls.
        numbered = sorted(enumerate(matchups), key=lambda each: each[1].seat)
        half = (len(matchups) + 1) // 2
        self._deliver(dict(numbered[:half]), {}, ahead.earlier)
        self._deliver(dict(numbered[half:]), {}, ahead.earlier)
        finished: dict[int, MetaEpisode] = {}
        unfinished = set(range(len(matchups)))
        while unfinished:
            if stopping():
                return None
            reply = self._collect()
            finished |= reply.finished
            unfinished.difference_update(reply.finished)
            ahead.note_requests(reply.requests)
            requests = self.endpoints.take(dict(sorted(reply.requests.items())))
            responses: dict[int, Answer] = {
                **sampler.round(requests),
                **self.endpoints.answers(stopping),
            }
            ahead.note_answers(responses)
            started = len(self._owners)
            self._deliver(ahead.start(started - len(finished), started), responses, ahead.earlier)
        self.endpoints.take({})  # An empty round, so that the calls still under way are answered.
        ahead.note_answers({**sampler.begun(), **self.endpoints.answers(stopping)})
        self._give_up()
        return [finished[key] for key in range(len(matchups))]

    def _deliver(
        self, matchups: Mapping[int, Matchup], responses: Mapping[int, Answer], earlier: HeadStart
    ) -> None:
        started = time.perf_counter()
        deliveries = [Delivery() for _ in self._workers]
        for key, matchup in matchups.items():
            self._owners[key] = owner = matchup.group % len(self._workers)
            deliveries[owner].matchups[key] = matchup
            if answers := earlier.get(matchup.member_seed):
                deliveries[owner].earlier[key] = answers
        for key, response in responses.items():
            deliveries[self._owners[key]].responses[key] = response
        for worker, delivery in zip(self._workers, deliveries, strict=True):
            worker.send(delivery)
        self.seconds_waited += time.perf_counter() - started

    def _give_up(self) -> None:
        """Ends the later steps' games, and discards the replies to the three open deliveries."""
        for worker in self._workers:
            worker.send(Delivery(last=True))
        for _ in range(3):
            self._collect()

    def _collect(self) -> Reply:
        started = time.perf_counter()
        merged = Reply()
        for worker in self._workers:
            reply = worker.receive()
            merged.requests.update(reply.requests)
            merged.finished.update(reply.finished)
        self.seconds_waited += time.perf_counter() - started
        return merged

    def close(self) -> None:
        self.endpoints.close()
        for worker in self._workers:
            worker.close()
