"""Answers the requests of many players at once: on the sampler's thread, or at an endpoint."""

import asyncio
import contextlib
import dataclasses
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from mage_jax.config.settings import ApiSettings
from mage_jax.errors import RunError
from mage_jax.rollout.endpoints import BadRequest, Endpoints
from mage_jax.rollout.models import ChatRequest, ChatResponse, Playing
from mage_jax.sampling.sampler import Replicas
from mage_jax.sampling.scheduler import Scheduler
from mage_jax.tokens.requests import Free, Request, Response, SamplingOptions, Tokens
from mage_jax.web.completions import Refusal

T = TypeVar("T")
_PIECE_TOKENS = 256
Watch = Callable[[Tokens, Tokens], None]  # Is given a prompt, and its reply so far.


@dataclasses.dataclass(frozen=True)
class _Ticket:
    request: Request
    watch: Callable[[Tokens], Any] | None
    future: Future = dataclasses.field(default_factory=Future)


class Engine:
    """Batches continuously: a request joins at the next round, and leaves when it is cancelled.

    Args:
      scheduler: None if every model is behind an endpoint.
      on_failure: Is called if the sampler fails, after which it answers nothing.
    """

    def __init__(
        self,
        scheduler: Scheduler | Replicas | None,
        api: ApiSettings,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._on_failure = scheduler, on_failure
        self._endpoints, self._callers = Endpoints(api), asyncio.Semaphore(api.concurrency)
        self._inbox: queue.SimpleQueue[_Ticket | None] = queue.SimpleQueue()
        self._tickets: dict[int, _Ticket] = {}
        self._keys = itertools.count()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    async def finish(
        self,
        playing: Playing[T],
        options: SamplingOptions | None = None,
        watch: Watch | None = None,
    ) -> T:
        """The result of `playing`, whose replies are drawn with `options`."""
        response: Any = None
        prompt: Tokens = ()
        with contextlib.closing(playing):
            while True:
                try:
                    request: Any = playing.send(response)
                except StopIteration as stop:
                    return stop.value
                request = dataclasses.replace(request, options=options)
                if isinstance(request, ChatRequest):
                    response = await self._call(request)
                else:
                    prompt = prompt or request.prompt  # Guidance goes on from part of a reply.
                    response = await self._sample(request, prompt, watch)

    def close(self) -> None:
        self._inbox.put(None)
        self._endpoints.close()
        self._thread.join()

    async def _call(self, request: ChatRequest) -> ChatResponse:
        def call() -> None:
            with contextlib.suppress(InvalidStateError):
                try:
                    future.set_result(self._endpoints.call(request))
                except Exception as error:
                    future.set_exception(error)

        if request.constraints.choices:
            raise Refusal("'choices' is not supported with a hosted model.", "choices")
        future: Future = Future()
        try:
            async with self._callers:
                threading.Thread(target=call, daemon=True).start()  # It must not hold up the exit.
                return await asyncio.wrap_future(future)
        except RunError as error:
            status = 400 if isinstance(error, BadRequest) else 502
            raise Refusal(str(error), status=status) from error

    async def _sample(self, request: Request, prompt: Tokens, watch: Watch | None) -> Response:
        """A reply gets its pages at the start, so a long limit is reached in pieces."""
        loop, written = asyncio.get_running_loop(), request.prompt[len(prompt) :]

        def report(tokens: Tokens) -> None:
            assert watch
            loop.call_soon_threadsafe(watch, prompt, written + tokens)

        async def draw(piece: Request) -> Response:
            self._inbox.put(ticket := _Ticket(piece, report if watch else None))
            return await asyncio.wrap_future(ticket.future)

        free, *others = request.segments
        if isinstance(free, Free) and not others:
            for limit in range(_PIECE_TOKENS, free.limit, _PIECE_TOKENS):
                shorter = (dataclasses.replace(free, limit=limit),)
                response = await draw(dataclasses.replace(request, segments=shorter))
                if not response.cut_off:
                    return response
                begun = Response(response.tokens, response.drawn)
                request = dataclasses.replace(request, begun=begun)
        return await draw(request)

    def _run(self) -> None:
        failure = None
        while (new := self._take_new()) is not None:
            try:
                if not failure:
                    self._take_round(new)
            except Exception as error:
                self._on_failure(failure := error)
            while failure and self._tickets:
                with contextlib.suppress(InvalidStateError):
                    refusal = Refusal("The model has failed, so the server stops.", status=503)
                    self._tickets.popitem()[1].future.set_exception(refusal)

    def _take_new(self) -> dict[int, Request] | None:
        """The requests that have come, for which it waits if it is idle. None once it is closed."""
        new = {}
        while not (self._tickets and self._inbox.empty()):
            if (ticket := self._inbox.get()) is None:
                return None
            key = next(self._keys)
            self._tickets[key], new[key] = ticket, ticket.request
        return new

    def _take_round(self, new: dict[int, Request]) -> None:
        scheduler, tickets = self._scheduler, self._tickets
        assert scheduler
        if cancelled := {key for key, ticket in tickets.items() if ticket.future.cancelled()}:
            scheduler.cancel(cancelled)
        for key in cancelled:
            del tickets[key]
        for key, response in scheduler.round({k: new[k] for k in new if k in tickets}).items():
            with contextlib.suppress(InvalidStateError):
                tickets.pop(key).future.set_result(response)
        for key, begun in scheduler.begun().items():
            if begun.tokens and (watch := tickets[key].watch):
                with contextlib.suppress(RuntimeError):  # The event loop has closed.
                    watch(begun.tokens)
