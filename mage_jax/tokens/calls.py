"""The ways in which models write tool calls: how each is read, and its grammar."""

import abc
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from mage_jax.errors import UserError
from mage_jax.messages import ToolCall

Parameters = Mapping[str, dict[str, Any]]  # The JSON schema of each tool's arguments, by its name.
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
CALL_TOKENS = (OPEN_CALL, CLOSE_CALL, "<|python_tag|>")
_ENDING = re.compile(rf"\s*(?:{CLOSE_CALL})?")


class Parsed(NamedTuple):
    """A reply's calls, and the rest of its text. `fault` says why another could not be read."""

    content: str
    calls: tuple[ToolCall, ...]
    fault: str = ""


class CallSyntax(abc.ABC):
    """One way to write calls. The body of each starts where a match of `opening` ends.

    Attributes:
      tag: What a model writes before a body, if anything.
      end_of_text: What closes an argument that is a text.
    """

    tag: ClassVar[str] = OPEN_CALL
    end_of_text: ClassVar[str] = '"'
    opening: ClassVar[re.Pattern] = re.compile(OPEN_CALL)

    def parse(self, text: str, tools: Parameters) -> Parsed:
        """A call that cannot be read stays in the content, with all that follows it."""
        content, calls, at = "", list[ToolCall](), 0
        while found := self.opening.search(text, at):
            try:
                call, end = self._read(text, found.end(), tools)
            except (ValueError, RecursionError) as error:
                fault = f"The tool call cannot be read: {error}"
                return Parsed((content + text[at:]).strip(), tuple(calls), fault)
            ending = _ENDING.match(text, end)
            assert ending
            content, at = content + text[at : found.start()], ending.end()
            calls.append(call)
        return Parsed((content + text[at:]).strip() if calls else text, tuple(calls))

    def grammar(self, tools: Parameters) -> str:
        """That of a body which calls one of `tools`, in llguidance's dialect of Lark."""
        rules = [self._rule(number, *tool) for number, tool in enumerate(tools.items())]
        calls = " | ".join(f"call{number}" for number in range(len(tools)))
        return "\n".join([f"start: /[ \\n]/? ({calls}) /[ \\n]/?", *rules])

    @abc.abstractmethod
    def _read(self, text: str, start: int, tools: Parameters) -> tuple[ToolCall, int]:
        """The call whose body is at `start`, and where it ends. Raises `ValueError`."""

    @abc.abstractmethod
    def _rule(self, number: int, name: str, parameters: dict[str, Any]) -> str:
        """The rule `call{number}`, and any that it needs."""


class TaggedJson(CallSyntax):
    """An object with a name and arguments, between tags. Granite and Qwen3 write this."""

    key = "arguments"

    def _read(self, text: str, start: int, tools: Parameters) -> tuple[ToolCall, int]:
        start = len(text) - len(text[start:].lstrip())
        body, end = json.JSONDecoder().raw_decode(text, start)
        if not (isinstance(body, dict) and isinstance(body.get("name"), str) and body["name"]):
            raise ValueError('It must be an object with a "name".')
        arguments = body.get("arguments", body.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError(f'Its "{self.key}" must be an object.')
        return _call(body["name"], arguments), end

    def _rule(self, number: int, name: str, parameters: dict[str, Any]) -> str:
        head = f'{{"name": {json.dumps(name)}, "{self.key}": '
        return f'call{number}: {json.dumps(head)} {_json_rule(parameters)} "}}"'


class BareJson(TaggedJson):
    """A reply that is nothing but such an object. Llama 3 writes this."""

    tag = ""
    opening = re.compile(r'\A(?:<\|python_tag\|>)?(?=\s*\{\s*"name")')
    key = "parameters"


class TaggedXml(CallSyntax):
    """An element for the function and one for each parameter, as Qwen3.5 writes them.

    A text stands there without quotes, so only the tool's schema tells "7" from 7.
    """

    end_of_text = "\n</parameter>\n"
    _function = re.compile(r"\s*<function=([^>\n]+)>")
    _parameter = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
    _end = re.compile(r"\s*</function>")

    def _read(self, text: str, start: int, tools: Parameters) -> tuple[ToolCall, int]:
        if not (function := self._function.match(text, start)):
            raise ValueError("It must start with <function=NAME>.")
        schemas, at = tools.get(function[1], {}).get("properties", {}), function.end()
        arguments = {}
        while parameter := self._parameter.match(text, at):
            name, at = parameter[1], parameter.end()
            arguments[name] = _typed(parameter[2], schemas.get(name, {}))
        if not (end := self._end.match(text, at)):
            raise ValueError("It must hold only parameters, and end with </function>.")
        return _call(function[1], arguments), end.end()

    def _rule(self, number: int, name: str, parameters: dict[str, Any]) -> str:
        elements, rules, closing = [], [], json.dumps(self.end_of_text)
        shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        for place, (key, schema) in enumerate(parameters["properties"].items()):
            rule, opening = f"value{number}_{place}", json.dumps(f"<parameter={key}>\n")
            text = _text_schema(schema)
            if text is None:
                rules.append(f"{rule}: {_json_rule(shared | schema)} {closing}")
            elif "enum" in text:
                rules.append(f"{rule}: ({' | '.join(map(json.dumps, text['enum']))}) {closing}")
            else:
                rules.append(f"{rule}[lazy]: /(.|\\n)*/ {closing}")
            elements.append(
                f"({opening} {rule}){'?' * (key not in parameters.get('required', ()))}"
            )
        head = json.dumps(f"<function={name}>\n")
        return "\n".join([f'call{number}: {head} {" ".join(elements)} "</function>"', *rules])


def syntax_of(written: str) -> CallSyntax:
    """The syntax in which a chat template has `written` a call."""
    if OPEN_CALL in written:
        return TaggedXml() if "<function=" in written else TaggedJson()
    if BareJson.opening.match(written):
        return BareJson()
    raise UserError(f"It writes a call as {written!r:.80}, which is no form that can be read.")


def _call(name: str, arguments: dict[str, Any]) -> ToolCall:
    """Raises `ValueError` for NaN, and for half of a surrogate pair, which JSON can spell."""
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()
    return ToolCall(name, text)


def _text_schema(schema: Any) -> dict[str, Any] | None:
    """The branch of `schema` that takes text, if it has one."""
    for branch in [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else ():
        kinds = branch.get("type", ())
        if "string" in kinds or any(isinstance(each, str) for each in branch.get("enum", ())):
            return branch
    return None


def _typed(value: str, schema: Any) -> Any:
    if _text_schema(schema) is None:
        with contextlib.suppress(ValueError):  # The template writes Python's True and None.
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value


def _json_rule(schema: dict[str, Any]) -> str:
    """With the spacing of the templates, so that no call can go on for ever in white space."""
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"%json {json.dumps(schema | {'x-guidance': spacing | {'lenient': True}})}"
