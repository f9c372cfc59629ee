"""Reads a request for a chat completion, and writes the answer, whole or in chunks."""

import dataclasses
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from mage_jax.errors import UserError
from mage_jax.messages import Answer, Constraints, Conversation, read_choices, read_messages
from mage_jax.tokens.requests import SamplingOptions
from mage_jax.tools import Tool, read_tools

Json = dict[str, Any]
_MOST_STOPS, _MOST_TOOLS, _MOST_CHOICES = 16, 128, 1024
_LONGEST_TEXT = 1000  # Of a choice or a stop string, in characters.
_READ = (
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "choices", "stop"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_k", "top_p", "seed"),
    *("stream", "stream_options"),
)
# These say who is asking, or how to bill them, and change no reply.
_IGNORED = ("user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key")
# Many clients send these, with the value that asks for nothing.
_IDLE = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("logprobs", "store"), False),
    "n": 1,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


class Refusal(UserError):
    """Answered with an HTTP `status` in OpenAI's form, naming the `field` that is at fault."""

    def __init__(self, message: str, field: str = "", status: int = 400, code: str = "") -> None:
        super().__init__(message)
        self.field, self.status, self.code = field, status, code

    def to_json(self) -> Json:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"param": self.field or None, "code": self.code or None}
        return {"error": {"message": str(self), "type": kinds.get(self.status, kind), **fields}}


class Partial(NamedTuple):
    """As much of a reply as no later token can change."""

    reasoning: str = ""
    content: str = ""


@dataclasses.dataclass(frozen=True)
class Completion:
    """A request for one reply. An entry of `options` is None where it says nothing."""

    model: str
    conversation: Conversation
    constraints: Constraints
    options: SamplingOptions
    seed: int | None
    stream: bool
    stream_usage: bool
    id: str = dataclasses.field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    def whole(self, answer: Answer) -> Json:
        message = answer.message.to_openai()
        if answer.message.tool_calls and not message["content"]:
            message["content"] = None
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(answer)}

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._envelope("chat.completion.chunk", [choice])

    def chunks_between(self, sent: Partial, now: Partial) -> Iterator[Json]:
        for key, before, after in zip(("reasoning_content", "content"), sent, now, strict=True):
            if rest := after[len(before) :]:
                yield self.chunk({key: rest})

    def last_chunks(self, sent: Partial, answer: Answer) -> Iterator[Json]:
        message = answer.message
        yield from self.chunks_between(sent, Partial(message.reasoning, message.text))
        for index, call in enumerate(message.to_openai().get("tool_calls", ())):
            yield self.chunk({"tool_calls": [{"index": index, **call}]})
        yield self.chunk({}, _finish_reason(answer))
        if self.stream_usage:
            yield self._envelope("chat.completion.chunk", []) | {"usage": _usage(answer)}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}


def read_completion(body: Json) -> Completion:
    """Raises `Refusal` for any field that is malformed, or that could not be honoured."""
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        if name not in _READ + _IGNORED and not (name in _IDLE and value == _IDLE[name]):
            message = f"'{name:.60}' is not supported. Leave it out."
            raise Refusal(message, f"{name:.60}", code="unsupported_parameter")

    def field(name: str, read: Callable[[Any], Any], default: Any = None) -> Any:
        try:
            return read(body[name]) if name in body else default
        except UserError as error:
            raise Refusal(f"In '{name}': {error}", name) from error

    if "messages" not in body:
        raise Refusal("'messages' is missing.", "messages")
    tools = field("tools", _read_schemas, ())
    required = field("tool_choice", lambda choice: _required(choice, tools), ())
    limit = field("max_completion_tokens", _count) or field("max_tokens", _count, 0)
    constraints = Constraints(
        choices=field("choices", _read_texts, ()),
        required=required,
        single_call=not field("parallel_tool_calls", _flag, True) and bool(tools),
        stop=field("stop", _read_stop, ()),
        limit=limit,
    )
    schemas = tuple(tool.schema for tool in tools if body.get("tool_choice") != "none")
    return Completion(
        model=field("model", _text, ""),
        conversation=Conversation(field("messages", read_messages), schemas),
        constraints=constraints,
        options=SamplingOptions(
            temperature=field("temperature", lambda value: _number(value, 0, 2)),
            top_k=field("top_k", lambda value: max(0, _whole(value, -1, 2**30))),
            top_p=field("top_p", lambda value: max(1e-9, _number(value, 0, 1))),
        ),
        seed=field("seed", lambda value: _whole(value, -(2**63), 2**64)),
        stream=field("stream", _flag, False),
        stream_usage=field("stream_options", _asks_for_usage, False),
    )


def _read_schemas(given: Any) -> tuple[Tool, ...]:
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise UserError("It is a list of JSON schemas.")
    if any(each.get("type", "function") != "function" for each in given):
        raise UserError("Only tools of the type 'function' are supported.")
    return read_tools(_few(given, _MOST_TOOLS))


def _required(choice: Any, tools: tuple[Tool, ...]) -> tuple[str, ...]:
    names = tuple(tool.name for tool in tools)
    match choice:
        case "auto" | "none":
            return ()
        case "required" if names:
            return names
        case {"type": "function", "function": {"name": name}} if name in names:
            return (name,)
    raise UserError("It is 'auto', 'none', or with tools, 'required' or one of them by name.")


def _read_texts(given: Any) -> tuple[str, ...]:
    choices = _few(read_choices(given), _MOST_CHOICES)
    if max(map(len, choices), default=0) > _LONGEST_TEXT:
        raise UserError(f"Each has at most {_LONGEST_TEXT} characters.")
    return choices


def _read_stop(given: Any) -> tuple[str, ...]:
    texts = given if isinstance(given, list) else [given]
    return _read_texts([each for each in _few(texts, _MOST_STOPS) if each != ""])


def _asks_for_usage(given: Any) -> bool:
    if not isinstance(given, Mapping):
        raise UserError("It is an object.")
    return bool(given.get("include_usage"))


def _few(items: Any, most: int) -> Any:
    if len(items) > most:
        raise UserError(f"It holds at most {most} entries.")
    return items


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise UserError("It is text.")
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise UserError("It is true or false.")
    return value


def _number(value: Any, least: float, most: float) -> float:
    if type(value) not in (int, float) or not least <= value <= most:
        raise UserError(f"It is a number from {least} to {most}.")
    return float(value)


def _whole(value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise UserError(f"It is a whole number from {least} to {most}.")
    return value


def _count(value: Any) -> int:
    return _whole(value, 1, 2**30)


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.cut_off else "tool_calls" if answer.message.tool_calls else "stop"


def _usage(answer: Answer) -> Json:
    prompt, reply = answer.prompt_tokens, answer.reply_tokens
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
