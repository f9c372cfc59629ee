"""Trains on a running OpenEnv server. Each episode is a session on its WebSocket."""

import asyncio
import contextlib
import functools
import json
import time
import urllib.request
from collections.abc import AsyncIterator, Callable
from typing import Any

from mage_jax.errors import RunError, UserError, printable
from mage_jax.games.chat.task import Chat, ChatTask
from mage_jax.games.protocol import Outcome
from mage_jax.games.tasks import MAX_TURNS, check_integer, check_text, require_extra

_RETRY_SECONDS = 0.05
_MOST_BYTES = 2**25  # Of one message.
_MODELS_FAULTS = ("VALIDATION_ERROR", "EXECUTION_ERROR")


class OpenEnvTask(ChatTask):
    """The server's tools are the agent's. One without tools gets `step`, which takes its action.

    Args:
      tasks: How many seeds `reset` is given, a fifth of them only in evaluation.
      prompt: Goes before the first observation, for a server that does not say what it wants.
    """

    def __init__(self, url: str, tasks: int = 1000, max_turns: int = 8, prompt: str = "") -> None:
        require_extra("openenv", ["websockets"])
        if not check_text("url", url).startswith(("http://", "https://")):
            raise UserError(f"game.options.url must start with http:// or https://, not '{url}'.")
        self.data = [{"seed": seed} for seed in range(check_integer("tasks", tasks, 2, 10**6))]
        self.max_turns = check_integer("max_turns", max_turns, 1, MAX_TURNS)
        self._url, self._prompt = url.rstrip("/"), check_text("prompt", prompt)
        self._queue = asyncio.Lock()

    async def run(self, chat: Chat, row: dict[str, Any]) -> Outcome:
        async with self._session(chat, row["seed"]) as session:
            opening = "\n".join(filter(None, [self._prompt, session.opening]))
            tools = await session.tools() or [(await self._step_schema(), session.act)]
            await chat.run([{"role": "user", "content": opening or "Begin."}], tools)
        reward = session.reward
        return Outcome(reward, reward, session.done and reward > 0, f"The reward was {reward:g}.")

    @contextlib.asynccontextmanager
    async def _session(self, chat: Chat, seed: int) -> AsyncIterator["_Session"]:
        """A server holds only so many sessions, so episodes queue for one."""
        import websockets

        try:
            async with contextlib.AsyncExitStack() as stack:
                with chat.untimed():
                    async with self._queue:
                        session = await self._connect(stack, seed)
                yield session
        except (OSError, websockets.WebSocketException) as error:
            raise RunError(f"The OpenEnv server at {self._url} failed: {error}") from error

    async def _connect(self, stack: contextlib.AsyncExitStack, seed: int) -> "_Session":
        import websockets

        address, deadline = "ws" + self._url.removeprefix("http") + "/ws", self._deadline()
        while time.monotonic() < deadline:
            socket = await websockets.connect(address, max_size=_MOST_BYTES, ping_timeout=None)
            if await asyncio.wait_for((session := _Session(socket)).reset(seed), self.timeout):
                await stack.enter_async_context(socket)
                return session
            await socket.close()
            await asyncio.sleep(_RETRY_SECONDS)
        raise RunError(f"The OpenEnv server had no session free for {self.timeout:g} seconds.")

    def _deadline(self) -> float:
        return time.monotonic() + self.timeout

    async def _step_schema(self) -> dict[str, Any]:
        return await asyncio.to_thread(_step_schema, self._url, self.timeout)


@functools.cache
def _step_schema(url: str, timeout: float) -> dict[str, Any]:
    with urllib.request.urlopen(f"{url}/schema", timeout=timeout) as response:
        action = json.load(response)["action"]
    action.get("properties", {}).pop("metadata", None)
    return {"name": "step", "description": "Takes an action.", "parameters": action}


class _Session:
    """One episode on the server, and what it has paid so far."""

    def __init__(self, socket: Any) -> None:
        self._socket = socket
        self.opening, self.reward, self.done = "", 0.0, False

    async def reset(self, seed: int) -> bool:
        """Whether the server had room for this session."""
        answer = await self._exchange("reset", {"seed": seed})
        if answer.get("code") == "CAPACITY_REACHED":
            return False
        self.opening = _as_text(self._observation(answer))
        return True

    async def tools(self) -> list[tuple[dict[str, Any], Callable[..., Any]]]:
        answer = await self._exchange("step", {"type": "list_tools"})
        return [
            (
                {key: tool[key] for key in ("name", "description")}
                | {"parameters": tool["input_schema"]},
                functools.partial(self._call, tool["name"]),
            )
            for tool in answer.get("observation", {}).get("tools", ())
        ]

    async def act(self, /, **action: Any) -> str:
        if self.done:
            return "The episode is over."
        answer = await self._exchange("step", action)
        if answer.get("code") in _MODELS_FAULTS:
            return f"Error: {answer.get('message')}"
        observation = self._observation(answer)
        self.reward, self.done = (
            self.reward + (answer.get("reward") or 0),
            answer.get("done", False),
        )
        if action.get("type") == "call_tool":
            return _result_of(observation)
        return _as_text(observation)

    async def _call(self, name: str, /, **arguments: Any) -> str:
        return await self.act(type="call_tool", tool_name=name, arguments=arguments)

    async def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Raises `RunError` if the connection fails, so that no model is blamed for it."""
        import websockets

        try:
            with contextlib.suppress(websockets.ConnectionClosed):  # It may have said why.
                await self._socket.send(json.dumps({"type": kind, "data": data}))
            return json.loads(await self._socket.recv())["data"]
        except (websockets.ConnectionClosed, ValueError, LookupError) as error:
            raise RunError(f"The OpenEnv server gave no answer to '{kind}': {error}") from error

    def _observation(self, answer: dict[str, Any]) -> dict[str, Any]:
        if "observation" not in answer:
            raise RunError(f"The OpenEnv server failed: {printable(str(answer)):.300}")
        return answer["observation"]


def _as_text(observation: dict[str, Any]) -> str:
    """Its `metadata` is for the trainer, and may give the answer away."""
    shown = {key: value for key, value in observation.items() if key != "metadata"}
    return json.dumps(shown, ensure_ascii=False) if shown else ""


def _result_of(observation: dict[str, Any]) -> str:
    match observation:
        case {"error": {"message": message}}:
            return f"Error: {message}"
        case {"result": {"content": [*parts]}}:
            return "\n".join(part.get("text", "") for part in parts)
        case {"result": str(text)}:
            return text
    return json.dumps(observation.get("result"), ensure_ascii=False)
