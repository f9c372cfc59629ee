"""A game worker: a process that runs games, prompts and tokenising beside the accelerator's.

It answers each `Delivery` with one `Report`, and exits as soon as its parent has gone.
"""

import concurrent.futures
import contextlib
import dataclasses
import gc
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection

from mage_jax.config.settings import Settings
from mage_jax.errors import RunError, UserError
from mage_jax.games.registry import load_game
from mage_jax.rollout.chat_episodes import runner_for
from mage_jax.rollout.lookahead import Answer, Answers, replaying
from mage_jax.rollout.meta_episode import MetaEpisodeRunner
from mage_jax.rollout.models import ChatRequest, Pending, Playing
from mage_jax.rollout.records import Matchup, MetaEpisode
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Request
from mage_jax.tokens.template import ChatFormat

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_QUIET_SECONDS, _MOST_SETTLING_SECONDS = 0.005, 0.25


@dataclasses.dataclass(frozen=True)
class WorkerSetup:
    """The first message to a game worker.

    Attributes:
      games: The settings of each game, by its label.
      longest_prompts: By whether a matchup is held out, and so need not fit the learner's rows.
    """

    games: Mapping[str, Settings]
    longest_prompts: Mapping[bool, int]
    chat: ChatFormat


@dataclasses.dataclass(frozen=True)
class Delivery:
    """Matchups to start and responses to go on with, keyed by the meta-episode's number.

    Attributes:
      earlier: What earlier steps have drawn for some of those matchups.
      last: Whether every meta-episode still in progress is to be given up.
    """

    matchups: dict[int, Matchup] = dataclasses.field(default_factory=dict)
    responses: dict[int, Answer] = dataclasses.field(default_factory=dict)
    earlier: dict[int, Answers] = dataclasses.field(default_factory=dict)
    last: bool = False


@dataclasses.dataclass(frozen=True)
class Report:
    """For each meta-episode that went on, its next request or its result.

    Attributes:
      waiting: The meta-episodes that wait for something slow in their worker.
    """

    requests: dict[int, Request | ChatRequest] = dataclasses.field(default_factory=dict)
    finished: dict[int, MetaEpisode] = dataclasses.field(default_factory=dict)
    waiting: set[int] = dataclasses.field(default_factory=set)


class Worker:
    """The meta-episodes in progress, which it drives from one wait to the next."""

    def __init__(self, setup: WorkerSetup) -> None:
        codec = Codec(setup.chat)
        self._runners: dict[tuple[str, bool], MetaEpisodeRunner] = {}
        for label, settings in setup.games.items():
            game = load_game(settings.game.name, settings.game.options)
            for held_out, limit in setup.longest_prompts.items():
                own = settings.with_prompt_tokens(limit)
                self._runners[label, held_out] = runner_for(game, own, codec)
        self._playing: dict[int, Playing[MetaEpisode]] = {}
        self._slow: dict[int, Pending] = {}

    def advance(self, delivery: Delivery) -> Report:
        for key, matchup in delivery.matchups.items():
            self._playing[key] = self._runners[matchup.game, matchup.held_out].play(matchup)
        for key, answers in delivery.earlier.items():
            self._playing[key] = replaying(self._playing[key], answers)
        report = Report()
        self._resume(dict.fromkeys(delivery.matchups) | delivery.responses, report)
        # Most waits are only for a task's own code. Catching those now keeps a group in one round.
        deadline = time.monotonic() + _MOST_SETTLING_SECONDS
        while self._slow and time.monotonic() < deadline:
            futures = [each.future for each in self._slow.values()]
            concurrent.futures.wait(futures, _QUIET_SECONDS)
            if not (over := [key for key, pending in self._slow.items() if pending.is_over()]):
                break
            self._resume(dict.fromkeys(over), report)
        if delivery.last:
            self._playing.clear()
            self._slow.clear()
        report.waiting.update(self._slow)
        return report

    def _resume(self, answers: Mapping[int, Answer | None], report: Report) -> None:
        for key, answer in answers.items():
            self._slow.pop(key, None)
            try:
                awaited = self._playing[key].send(answer)
            except StopIteration as stop:
                report.finished[key] = stop.value
                del self._playing[key]
                continue
            if isinstance(awaited, Pending):
                self._slow[key] = awaited
            else:
                report.requests[key] = awaited


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """A rollout makes many records and no cycles, so Python's collector would search in vain."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def serve(descriptor: int) -> None:
    """The body of the process, which talks to its parent on the socket `descriptor`."""
    # The parent decides when to stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(descriptor)
    inbox: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    try:
        worker = Worker(inbox.get())
        with collecting_rarely():
            while True:
                connection.send(worker.advance(inbox.get()))
    except UserError as error:
        connection.send(error)
    except Exception:
        connection.send(RunError(f"The game failed:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    threading.Event().wait()  # Stay until the parent has read that and hung up.


def _listen(connection: Connection, inbox: queue.SimpleQueue) -> None:
    """Always reading means that the parent's sends never block, even on a game that hangs."""
    try:
        while True:
            inbox.put(connection.recv())
    except (EOFError, OSError):
        os._exit(0)
