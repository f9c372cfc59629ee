"""What the author of a chat task writes against: `ChatTask`, and the `Chat` that it is handed."""

import abc
import asyncio
import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from mage_jax.errors import UserError
from mage_jax.games.protocol import Outcome
from mage_jax.messages import Answer, Constraints, Conversation, read_choices, read_messages
from mage_jax.tools import read_tools, run_tool

Messages = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Call:
    """Asks the agent, or else the hosted `model`, for the `Answer` that `future` is to get."""

    conversation: Conversation
    constraints: Constraints = dataclasses.field(default_factory=Constraints)
    model: str = ""
    future: Future = dataclasses.field(default_factory=Future)


class Chat:
    """The agent, as one episode talks to it. Messages are in OpenAI's form."""

    def __init__(
        self, send: Callable[[Call], None], max_turns: int, address: Callable[[], tuple[str, str]]
    ) -> None:
        self._send, self._max_turns, self._address = send, max_turns, address
        self._untimed_seconds, self._untimed_since = 0.0, math.inf

    @property
    def base_url(self) -> str:
        """Where any OpenAI client reaches this agent. Its calls are turns of this episode."""
        return self._address()[0]

    @property
    def api_key(self) -> str:
        """The key for `base_url`."""
        return self._address()[1]

    async def reply(
        self, messages: Messages, tools: Iterable[Any] = (), choices: Sequence[str] = ()
    ) -> dict[str, Any]:
        """One assistant message, which is not appended. Any calls in it are yours to run.

        Args:
          tools: Functions or JSON schemas.
          choices: If given, its content is one of these texts.
        """
        schemas = tuple(tool.schema for tool in read_tools(tools))
        call = Call(
            Conversation(read_messages(messages), schemas), Constraints(read_choices(choices))
        )
        return (await self._ask(call)).message.to_openai()

    async def run(self, messages: Messages, tools: Iterable[Any] = ()) -> dict[str, Any]:
        """Appends replies and their tools' results, and returns the last reply.

        It ends with a reply that calls no tool, or after the task's `max_turns` replies.

        Args:
          tools: Functions, sync or async, or pairs of a JSON schema and its function.
        """
        known = read_tools(tools)
        if lacking := [tool.name for tool in known if not tool.function]:
            raise UserError(
                f"chat.run cannot run '{lacking[0]}', which is only a schema. Give it as"
                " (schema, function), or use chat.reply."
            )
        schemas = tuple(tool.schema for tool in known)
        for _ in range(self._max_turns):
            reply, fault, *_ = await self._ask(Call(Conversation(read_messages(messages), schemas)))
            messages.append(reply.to_openai())
            for call in reply.tool_calls:
                result = await run_tool(call, known)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if fault:
                messages.append({"role": "tool", "content": f"Error: {fault}"})
            elif not reply.tool_calls:
                break
        return reply.to_openai()

    async def ask(self, model: str, messages: Messages) -> str:
        """What `api:MODEL` replies, as a simulated customer or a judge. It is no turn."""
        if not model:
            raise UserError("chat.ask needs a model, such as api:NAME.")
        call = Call(Conversation(read_messages(messages)), model=model)
        return (await self._ask(call)).message.text

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Stops the clock of the episode's time limit, as it queues for something shared."""
        self._untimed_since = time.monotonic()
        try:
            yield
        finally:
            self._untimed_seconds, self._untimed_since = self.untimed_seconds, math.inf

    @property
    def untimed_seconds(self) -> float:
        return self._untimed_seconds + max(0.0, time.monotonic() - self._untimed_since)

    async def _ask(self, call: Call) -> Answer:
        self._send(call)
        return await asyncio.wrap_future(call.future)


class ChatTask(abc.ABC):
    """Tasks from a table of rows. The constructor's keyword arguments are `config.game.options`.

    One instance runs many episodes at once, so keep an episode's state inside `run`.

    Attributes:
      data: A JSONL, CSV or Parquet file beside the class's own, or an iterable of dictionaries.
        `game.options.data` replaces it.
      group_by: Rows that share this column make a meta-episode. Without it, a row is tried again.
      rules: Opens the prompt that asks for a note.
      max_turns: The most replies in one `chat.run`.
      timeout: The seconds that an episode may take, apart from waiting for models.
      forfeit: The outcome of one that runs out of time, or outgrows the model's context.
    """

    data: str | os.PathLike | Iterable[Mapping[str, Any]] = ""
    group_by: str = ""
    rules: str = ""
    max_turns: int = 8
    timeout: float = 600.0
    forfeit: Outcome = Outcome()

    @abc.abstractmethod
    async def run(self, chat: Chat, row: dict[str, Any]) -> Outcome:
        """Plays one episode. The agent remembers only the conversation and the feedback."""
