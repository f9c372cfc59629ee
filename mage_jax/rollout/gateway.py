"""`chat.base_url`: a server on loopback, whose requests become turns of the episodes they name."""

import asyncio
import functools
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from mage_jax.games.chat.task import Call
from mage_jax.messages import Answer
from mage_jax.web import require_server
from mage_jax.web.completions import Completion, Refusal

_BODY_BYTES, _REQUESTS = 2**25, 2**16
_lines: dict[str, "Line"] = {}  # Of the episodes in progress, by the secret in their address.
_starting = threading.Lock()


class Line:
    """Hands one episode's requests to `send`, from when its address is first asked for.

    A reply is drawn at the run's own temperature and seed, since it is to be trained on.
    """

    def __init__(self, send: Callable[[Call], None]) -> None:
        self._send, self._secret, self._is_closed = send, secrets.token_hex(16), False
        self._latest: dict[Any, Future] = {}  # The answer to each distinct request.
        self._undelivered: set[Future] = set()
        self._futures: list[Future] = []
        self._lock = threading.Lock()

    def address(self) -> tuple[str, str]:
        """The base URL and the key."""
        with _starting:
            url, key = _server()
        with self._lock:
            if not self._is_closed:
                _lines[self._secret] = self
        return f"{url}/episodes/{self._secret}/v1", key

    async def answer(self, asked: Completion, is_retry: bool) -> Answer:
        """A request that is sent again, as its answer never came, is still only one turn."""
        key = (asked.conversation, asked.constraints)
        with self._lock:
            if self._is_closed:
                raise _ended()
            future = self._latest.get(key)
            if not (future and (is_retry or future in self._undelivered)):
                call = Call(asked.conversation, asked.constraints)
                future = self._latest[key] = call.future
                self._futures.append(future)
                self._send(call)
        self._undelivered.discard(future)
        try:
            return await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError:
            self._undelivered.add(future)
            raise

    def close(self) -> None:
        """Refuses the requests that are still waiting, and all later ones."""
        with self._lock:
            self._is_closed = True
            _lines.pop(self._secret, None)
        for future in self._futures:
            with suppress(InvalidStateError):
                future.set_exception(_ended())


def _ended() -> Refusal:
    return Refusal("This episode is over.", status=410)


@functools.cache
def _server() -> tuple[str, str]:
    """Starts this process's server, in a thread that no blocking client can hold up."""
    require_server()
    from mage_jax.web import app

    async def complete(request: Any, asked: Completion, report: Callable) -> Answer:
        if not (line := _lines.get(request.path_params["secret"])):
            raise _ended()
        attempt = request.headers.get("x-stainless-retry-count", "0")  # As OpenAI's clients count.
        return await line.answer(asked, is_retry=attempt != "0")

    key, listening = secrets.token_hex(16), app.listen("127.0.0.1", 0)
    routes = app.chat_routes("/episodes/{secret}", "agent", complete)
    server = app.make_server(routes, key, app.Limits(_BODY_BYTES, _REQUESTS))
    threading.Thread(target=server.run, args=([listening],), daemon=True).start()
    return f"http://127.0.0.1:{listening.getsockname()[1]}", key
