"""Calls the models behind `OPENAI_BASE_URL`, many at once."""

import collections
import dataclasses
import functools
import importlib.util
import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

from mage_jax.config.settings import ApiSettings
from mage_jax.errors import RunError, UserError
from mage_jax.rollout.records import ChatRequest, ChatResponse
from mage_jax.tokens.requests import Request

_SECONDS_BETWEEN_LOOKS = 0.2  # At whether the run is to stop.
_SHORTEST_SECRET = 8  # Anything shorter is a placeholder, and may well be a word of a reply.


@dataclasses.dataclass(frozen=True)
class ApiUsage:
    """The calls that were answered, and their tokens as the server counted them."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: "ApiUsage") -> "ApiUsage":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return ApiUsage(*map(sum, pairs))


def check_endpoint() -> None:
    """Raises `UserError` unless the client is installed and has an address."""
    if not os.environ.get("OPENAI_BASE_URL", "").startswith(("http://", "https://")):
        raise UserError(
            "A model behind an API needs the address of its server in OPENAI_BASE_URL, such as"
            " http://127.0.0.1:8000/v1, and any key in OPENAI_API_KEY."
        )
    if not importlib.util.find_spec("openai"):
        raise UserError("A model behind an API needs an extra: pip install 'mage-jax[api]'")


class Endpoints:
    """Answers `ChatRequest`s in rounds, beside the sampler.

    The calls of one round are answered in the next, however long they take. So two rounds' calls
    are in flight together, and what the sampler is asked, and when, never depends on the clock.
    """

    def __init__(self, settings: ApiSettings) -> None:
        self._settings = settings
        self._rounds: collections.deque[dict[int, futures.Future]] = collections.deque([{}])
        self._waiting: queue.SimpleQueue = queue.SimpleQueue()
        self._threads = 0
        self._lock = threading.Lock()
        self._unreported, self._tokens = ApiUsage(), 0
        self._failure: Exception | None = None

    def take(self, requests: Mapping[int, Request | ChatRequest]) -> dict[int, Request]:
        """Starts a round's calls, and returns the requests that are left for the sampler."""
        chats = {key: each for key, each in requests.items() if isinstance(each, ChatRequest)}
        self._rounds.append({key: self._submit(each) for key, each in chats.items()})
        return {key: each for key, each in requests.items() if isinstance(each, Request)}

    def answers(self, stopping: Callable[[], bool]) -> dict[int, ChatResponse]:
        """Waits for the calls of the round before the latest. Returns none once `stopping`."""
        calls = self._rounds.popleft()
        while calls and futures.wait(calls.values(), _SECONDS_BETWEEN_LOOKS).not_done:
            if self._failure:
                raise self._failure
            if stopping():
                return {}
        return {key: call.result() for key, call in calls.items()}

    def call(self, request: ChatRequest) -> ChatResponse:
        """One call, with the client's retries. Raises `RunError` if it fails in the end."""
        import openai

        settings = self._settings
        if 0 < settings.token_budget <= self._tokens:
            raise RunError(
                f"The calls have used {self._tokens} tokens, and api.token_budget is"
                f" {settings.token_budget}. Raise it, or play fewer games."
            )
        roles = {"system": request.system, "user": request.message}
        try:
            completion = self._client.chat.completions.create(
                model=request.model,
                messages=[{"role": role, "content": text} for role, text in roles.items() if text],
                temperature=settings.temperature,
                seed=request.seed % 2**31,
                **({"max_tokens": settings.max_tokens} if settings.max_tokens else {}),
            )
        except (openai.OpenAIError, ValueError) as error:
            cause = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
            raise _failed(request, cause) from None
        if not getattr(completion, "choices", None) or not completion.choices[0].message:
            raise _failed(request, f"the answer is no chat completion: {completion}")
        self._count(request, completion.usage)
        choice = completion.choices[0]
        text = _without_key(choice.message.content or "").encode(errors="replace").decode()
        return ChatResponse(text, choice.finish_reason == "length")

    def report_usage(self) -> ApiUsage:
        """What has been used since this was last asked."""
        with self._lock:
            usage, self._unreported = self._unreported, ApiUsage()
        return usage

    def close(self) -> None:
        """Lets no further call start."""
        self._failure = self._failure or RunError("The run has ended.")
        for _ in range(self._threads):
            self._waiting.put(None)

    @functools.cached_property
    def _client(self) -> Any:
        import openai

        check_endpoint()
        return openai.OpenAI(
            base_url=os.environ["OPENAI_BASE_URL"],
            api_key=os.environ.get("OPENAI_API_KEY") or "none",  # A local server needs none.
            timeout=self._settings.timeout,
            max_retries=self._settings.retries,
        )

    def _count(self, request: ChatRequest, usage: Any) -> None:
        tokens = [getattr(usage, name, 0) or 0 for name in ("prompt_tokens", "completion_tokens")]
        if self._settings.token_budget and not any(tokens):
            raise _failed(request, "the server counts no tokens, so api.token_budget cannot hold.")
        with self._lock:
            self._unreported += ApiUsage(1, *tokens)
            self._tokens += sum(tokens)

    def _submit(self, request: ChatRequest) -> futures.Future:
        """An executor's threads would hold up the exit of a stopped run for all their retries."""
        if self._threads < self._settings.concurrency:
            _ = self._client
            threading.Thread(target=self._serve, daemon=True).start()
            self._threads += 1
        future: futures.Future = futures.Future()
        self._waiting.put((request, future))
        return future

    def _serve(self) -> None:
        for request, future in iter(self._waiting.get, None):
            try:
                if not self._failure:
                    future.set_result(self.call(request))
                    continue
            except Exception as error:
                self._failure = self._failure or error
            future.set_exception(self._failure)


def _failed(request: ChatRequest, cause: str) -> RunError:
    return RunError(f"A call to the model '{request.model}' failed: {_without_key(cause):.600}")


def _without_key(text: str) -> str:
    """A server may repeat the key, above all when it refuses it."""
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    return text.replace(key, "[the key]") if len(key) >= _SHORTEST_SECRET else text
