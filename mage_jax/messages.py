"""Conversations as OpenAI's chat protocol has them, which everything outside the model speaks."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mage_jax.errors import UserError

ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "function": "tool", "ipython": "tool"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_PARTS = ("thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call of the tool `name`. `arguments` is a JSON object, as text."""

    name: str
    arguments: str
    id: str = ""

    def to_json(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.loads(self.arguments)}
        return _filled(id=self.id, type="function", function=function)


@dataclasses.dataclass(frozen=True)
class Message:
    """What one of the `ROLES` says.

    Attributes:
      parts: Its text, in pieces that are read with nothing between them.
      tool_call_id, name: For a tool's result, the call that it answers and the tool.
    """

    role: str
    parts: tuple[str, ...]
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def to_json(self) -> dict[str, Any]:
        """The message as chat templates take it."""
        return {"role": self.role, "content": self.text} | _filled(
            reasoning_content=self.reasoning,
            tool_calls=[call.to_json() for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
            name=self.name,
        )

    def to_openai(self) -> dict[str, Any]:
        """The message as OpenAI's protocol has it, with each call's arguments as text."""
        stored = self.to_json()
        for call, entry in zip(self.tool_calls, stored.get("tool_calls", ()), strict=True):
            entry["function"]["arguments"] = call.arguments
        return stored


@dataclasses.dataclass(frozen=True)
class Constraints:
    """What a caller asks of one reply.

    Attributes:
      choices: If given, the texts of which it is one.
      required: If given, the names of the tools of which it must call one.
      stop: It ends before the first of these texts.
      limit: Its most tokens, or 0 for the run's own limit.
    """

    choices: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    single_call: bool = False
    stop: tuple[str, ...] = ()
    limit: int = 0


class Answer(NamedTuple):
    """A model's `message`. `fault` says why a call in it could not be read, and is left as text."""

    message: Message
    fault: str = ""
    cut_off: bool = False
    prompt_tokens: int = 0
    reply_tokens: int = 0


@dataclasses.dataclass(frozen=True)
class Conversation:
    """All that a model reads before it replies. Each of `tools` is a JSON schema, as text."""

    messages: tuple[Message, ...]
    tools: tuple[str, ...] = ()

    @classmethod
    def asking(cls, *parts: str, system: str = "") -> "Conversation":
        """One message of the user, after any system prompt."""
        user = Message("user", parts)
        return cls((Message("system", (system,)), user) if system else (user,))

    def opened_with(self, parts: tuple[str, ...], system: str = "") -> "Conversation":
        """The conversation with `parts` before all that is said, and `system` if it has none.

        They go after the system prompt and the tools, which all users then share as a prefix.
        """
        messages = list(self.messages)
        if system and messages[0].role != "system":
            messages.insert(0, Message("system", (system,)))
        at = next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))
        if parts and at < len(messages) and messages[at].role == "user":
            messages[at] = dataclasses.replace(messages[at], parts=parts + messages[at].parts)
        elif parts:
            messages.insert(at, Message("user", parts))
        return Conversation(tuple(messages), self.tools)


def narrate(*exchanges: Sequence[Message]) -> tuple[str, ...]:
    """The events of an episode, as its agent is to remember them, from each call and its reply.

    What a call repeats of an earlier one is told once. System prompts and reasoning are left out.
    """
    told = dict.fromkeys(each for exchange in exchanges for each in tell(exchange))
    return tuple(event for _, events in told for event in events)


def tell(exchange: Sequence[Message]) -> list[tuple[bytes, tuple[str, ...]]]:
    """The events of each message that has any, after a digest of them and of all before them."""
    told, so_far = [], hashlib.sha256()
    for events in filter(None, (tuple(_events_of(message)) for message in exchange)):
        so_far.update(json.dumps(events).encode())
        told.append((so_far.digest(), events))
    return told


def _events_of(message: Message) -> Iterator[str]:
    """Further lines are set in, so that nobody's text can pass for another's."""
    speaker = {"user": "User", "assistant": "You", "tool": "Result"}.get(message.role)
    if speaker and (text := message.text.strip()):
        yield f"{speaker}: " + "\n  ".join(text.splitlines())
    for call in message.tool_calls:
        yield f"You called {' '.join(call.name.split())} with {call.arguments}"


def read_messages(stored: Any) -> tuple[Message, ...]:
    """A conversation that a model is to go on with."""
    if not isinstance(stored, list | tuple) or not stored:
        raise UserError(f"The messages are a list with at least one, not {stored!r:.60}.")
    return tuple(map(read_message, stored))


def read_choices(stored: Any) -> tuple[str, ...]:
    """The texts among which a reply is to choose."""
    is_list = isinstance(stored, Sequence) and not isinstance(stored, str)
    if not (is_list and all(isinstance(each, str) and each for each in stored)):
        raise UserError(f"The choices are a list of texts, not {stored!r:.60}.")
    return tuple(dict.fromkeys(stored))


def read_message(stored: Any) -> Message:
    """The message that a JSON object holds. Raises `UserError` for what is not text and calls."""
    if not isinstance(stored, dict):
        raise UserError(f'A message is an object with a "role", not {stored!r:.60}.')
    role = _text(stored, "role")
    role = _OTHER_NAMES.get(role, role)
    if role not in ROLES:
        raise UserError(f"A message's role is one of {', '.join(ROLES)}, not {role!r:.60}.")
    calls = stored.get("tool_calls") or [*filter(None, [stored.get("function_call")])]
    if not isinstance(calls, list):
        raise UserError(f'"tool_calls" is a list, not {calls!r:.60}.')
    if stored.get("content") is None and not (calls or any(map(stored.get, _REASONING_KEYS))):
        raise UserError(f'A message has "content" or "tool_calls", unlike {stored!r:.60}.')
    return Message(
        role=role,
        parts=(read_content(stored.get("content")),),
        reasoning=_read_reasoning(stored),
        tool_calls=tuple(map(read_call, calls)),
        tool_call_id=_text(stored, "tool_call_id"),
        name=_text(stored, "name"),
    )


def read_content(content: Any) -> str:
    """The text of a message's content, which may be missing or be a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise UserError(f'"content" is text or a list of parts, not {content!r:.60}.')
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            texts.append(part)
        elif kind in _TEXT_PARTS:
            texts.append(_text(part, "text"))
        elif kind not in _REASONING_PARTS:
            raise UserError(f"Only text can be read, and one part of the content is {part!r:.60}.")
    return "".join(texts)


def _read_reasoning(stored: dict[str, Any]) -> str:
    """Servers and data sets keep it under one of several keys, or as a part of the content."""
    content = stored.get("content")
    parts = content if isinstance(content, list) else []
    holders = [
        each for each in parts if isinstance(each, dict) and each["type"] in _REASONING_PARTS
    ]
    in_field = next(filter(None, map(stored.get, _REASONING_KEYS)), None)
    in_parts = (read_content(part.get(part["type"], part.get("text"))) for part in holders)
    return read_content(in_field) or "\n\n".join(in_parts)


def read_call(stored: Any) -> ToolCall:
    function = stored.get("function", stored) if isinstance(stored, dict) else None
    if not isinstance(function, dict) or not _text(function, "name"):
        raise UserError(f'A tool call has a "name" and "arguments", unlike {stored!r:.60}.')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise UserError(f"A tool call's arguments are not JSON: {error}.") from error
    if not isinstance(arguments, dict):
        raise UserError(f"A tool call's arguments are an object, not {arguments!r:.60}.")
    return ToolCall(
        function["name"], json.dumps(arguments, ensure_ascii=False), _text(stored, "id")
    )


def _text(stored: dict[str, Any], key: str) -> str:
    if not isinstance(value := stored.get(key), str | None):
        raise UserError(f'"{key}" is text, not {value!r:.60}.')
    return value or ""


def _filled(**fields: Any) -> dict[str, Any]:
    """Templates ask whether a key is there, so an empty one is left out."""
    return {name: value for name, value in fields.items() if value}
