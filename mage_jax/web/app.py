"""The web application: who may call it, how much it takes on, and the routes of the protocol."""

import asyncio
import contextlib
import dataclasses
import hmac
import ipaddress
import json
import logging
import socket
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mage_jax.errors import PromptTooLong, UserError
from mage_jax.messages import Answer
from mage_jax.web.completions import Completion, Json, Partial, Refusal, read_completion

# Answers a completion, and may report on the way what it has written so far.
Complete = Callable[[Request, Completion, Callable[[Partial], None]], Awaitable[Answer]]
HEALTH = "/health"
_GRACE_SECONDS = 20
_IDLE_CONNECTION_SECONDS = (
    75  # Longer than clients keep one, so that they are the ones to close it.
)


@dataclasses.dataclass(frozen=True)
class Limits:
    """The most bytes of a request's body, and the most requests that are open at once."""

    body_bytes: int
    requests: int


def make_server(routes: Sequence[Route], key: str, limits: Limits) -> uvicorn.Server:
    """Its log holds no path and no message, since both can be a user's own."""

    async def refuse(request: Request, error: Any) -> Response:
        message = f"{error.detail}. Chat completions are at …/v1/chat/completions."
        return _refusing(Refusal(message, status=error.status_code))

    app = Starlette(
        routes=routes,
        middleware=[Middleware(_Guard, key, limits)],
        exception_handlers={HTTPException: refuse},
    )
    app.router.redirect_slashes = False
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return uvicorn.Server(config)


def listen(host: str, port: int) -> socket.socket:
    """A socket at which clients can already queue."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen at {host}, port {port}: {error}") from error
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def chat_routes(prefix: str, model: str, complete: Complete) -> list[Route]:
    """The protocol's routes under `prefix`, for one `model`, whatever a request calls it."""

    async def models(request: Request) -> Response:
        entry = {"id": model, "object": "model", "created": 0, "owned_by": "mage-jax"}
        return JSONResponse({"object": "list", "data": [entry]})

    async def completions(request: Request) -> Response:
        asked = read_completion(await read_json(request))
        asked = dataclasses.replace(asked, model=asked.model or model)
        events = _events(request, asked, complete)
        first = await anext(events)  # Until then, a fault can still be the status.
        if asked.stream:
            return StreamingResponse(_stream(asked, first, events), media_type="text/event-stream")
        await events.aclose()
        return JSONResponse(asked.whole(first))

    return [
        Route(f"{prefix}/v1/models", models),
        Route(f"{prefix}/v1/chat/completions", completions, methods=["POST"]),
    ]


async def read_json(request: Request) -> Json:
    try:
        body = json.loads(await request.body())
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # Half a pair is no text.
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {getattr(error, 'msg', error)}") from error
    if not isinstance(body, dict):
        raise Refusal("The body must be a JSON object.")
    return body


async def _events(request: Request, asked: Completion, complete: Complete) -> Any:
    """Each `Partial` of a streamed reply, and then the `Answer`. It is given up with the client."""
    queue: asyncio.Queue = asyncio.Queue()
    work = asyncio.ensure_future(complete(request, asked, queue.put_nowait))
    leaving = asyncio.ensure_future(request.receive())
    for each in (work, leaving):
        each.add_done_callback(queue.put_nowait)
    leaving.add_done_callback(lambda _: work.cancel())
    try:
        while (event := await queue.get()) is not work:
            if event is leaving:
                raise ClientDisconnect
            yield event
        yield work.result()
    finally:
        leaving.cancel()


async def _stream(asked: Completion, event: Any, events: Any) -> AsyncIterator[str]:
    def as_event(data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"

    sent = Partial()
    async with contextlib.aclosing(events):
        yield as_event(asked.chunk({"role": "assistant", "content": ""}))
        try:
            while isinstance(event, Partial):
                # Half a character can make some tokenizers take back whole ones for a while.
                if all(map(str.startswith, event, sent)):
                    yield "".join(map(as_event, asked.chunks_between(sent, event)))
                    sent = event
                event = await anext(events)
            yield "".join(map(as_event, asked.last_chunks(sent, event)))
        except Exception as error:
            yield as_event(_as_refusal(error).to_json())
    yield "data: [DONE]\n\n"


@dataclasses.dataclass
class _Guard:
    """Turns away whoever may not call, or asks for too much, and answers every failure."""

    app: ASGIApp
    key: str
    limits: Limits
    _open: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, has_answered = 0, False

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        async def noted(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        self._open += 1
        try:
            self._admit(Request(scope))
            await self.app(scope, counted, noted)
        except Exception as error:
            refusal = _as_refusal(error)
            if not has_answered:
                await _refusing(refusal)(scope, receive, send)
        finally:
            self._open -= 1

    def _admit(self, request: Request) -> None:
        headers = request.headers
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise Refusal("A web page may not call this server.", status=403)
        # A page can point a name of its own at this machine, and then counts as its origin.
        host = headers.get("host", "").removesuffix(f":{request.url.port}").strip("[]")
        if not (self.key or is_loopback(host)):
            raise Refusal("Without a key, this server answers only as localhost.", status=403)
        if request.scope["path"] == HEALTH:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), self.key.encode())
        if self.key and not (is_right and scheme.lower() == "bearer"):
            raise Refusal("The API key is missing or wrong.", status=401, code="invalid_api_key")
        self._check_size(int(headers.get("content-length", 0)))
        if self._open > self.limits.requests:
            raise Refusal("The server is full. Try again shortly.", status=429, code="queue_full")

    def _check_size(self, size: int) -> None:
        if size > (most := self.limits.body_bytes):
            raise Refusal(f"A request may have at most {most:,} bytes.", status=413)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, PromptTooLong):
        return Refusal(str(error), "messages", code="context_length_exceeded")
    if isinstance(error, UserError):
        return Refusal(str(error))
    if isinstance(error, ClientDisconnect):
        return Refusal("The client has left.", status=499)
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("A request failed with %s:\n%s", type(error).__name__, where)
    return Refusal("The server failed. Its log says where.", status=500)


def _refusing(refusal: Refusal) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
    return JSONResponse(refusal.to_json(), refusal.status, headers.get(refusal.status))
