"""Starts the game workers and plays matchups through them and a sampler, in rounds."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection

from mage_jax.config.sections.games import ApiSettings
from mage_jax.errors import RunError
from mage_jax.rollout.endpoints import Endpoints
from mage_jax.rollout.records import ChatResponse, Matchup, MetaEpisode
from mage_jax.rollout.worker import Delivery, Reply, WorkerSetup
from mage_jax.tokens.requests import Request, Response

# Takes the new requests, works for a round, and returns the responses that it finished.
SampleRound = Callable[[Mapping[int, Request]], Mapping[int, Response]]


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

    def play(
        self,
        matchups: Sequence[Matchup],
        sample_round: SampleRound,
        stopping: Callable[[], bool] = lambda: False,
    ) -> list[MetaEpisode] | None:
        """Plays every matchup, or returns None once `stopping`, after which no more can be played.

        Two deliveries are always under way, so the responses of round r come back as requests in
        round r + 2, and the games run while the sampler works. Nothing depends on the clock or on
        the number of processes.
        """
        self.seconds_waited = 0.0
        owner = [matchup.group % len(self._workers) for matchup in matchups]
        numbered = list(enumerate(matchups))
        half = (len(numbered) + 1) // 2
        self._deliver(owner, matchups=dict(numbered[:half]))
        self._deliver(owner, matchups=dict(numbered[half:]))
        finished: dict[int, MetaEpisode] = {}
        while len(finished) < len(matchups):
            if stopping():
                return None
            reply = self._collect()
            finished |= reply.finished
            requests = self.endpoints.take(dict(sorted(reply.requests.items())))
            responses: dict[int, Response | ChatResponse] = dict(sample_round(requests))
            responses |= self.endpoints.answers(stopping)
            self._deliver(owner, responses=responses)
        self._collect()  # The two deliveries still under way are empty.
        self._collect()
        return [finished[key] for key in range(len(matchups))]

    def _deliver(
        self,
        owner: Sequence[int],
        matchups: Mapping[int, Matchup] | None = None,
        responses: Mapping[int, Response | ChatResponse] | None = None,
    ) -> None:
        started = time.perf_counter()
        deliveries = [Delivery() for _ in self._workers]
        for key, matchup in (matchups or {}).items():
            deliveries[owner[key]].matchups[key] = matchup
        for key, response in (responses or {}).items():
            deliveries[owner[key]].responses[key] = response
        for worker, delivery in zip(self._workers, deliveries, strict=True):
            worker.send(delivery)
        self.seconds_waited += time.perf_counter() - started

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
