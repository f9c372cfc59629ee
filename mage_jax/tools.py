"""The tools that a model may call: their schemas, whether a call fits one, and running it."""

import asyncio
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mage_jax.errors import RunError, UserError
from mage_jax.messages import ToolCall

_LONGEST_FAULT = 300  # In characters.
_described: dict[Any, str] = {}  # The schemas of functions, by their code and documentation.


@dataclasses.dataclass(frozen=True)
class Tool:
    """`schema` is the tool in OpenAI's form, as JSON. Without a `function`, the caller runs it."""

    schema: str
    function: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return json.loads(self.schema)["function"]["name"]


def read_tools(given: Iterable[Any]) -> tuple[Tool, ...]:
    """Each is a function, a JSON schema, or a pair of a schema and its function."""
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise UserError(f"The tools are a list, not {given!r:.60}.")
    tools = tuple(map(_read_tool, given))
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise UserError(f"Two tools are called '{max(names, key=names.count)}'.")
    return tools


def _read_tool(given: Any) -> Tool:
    match given:
        case Mapping():
            return Tool(_checked_schema(json.dumps(given, ensure_ascii=False)))
        case (Mapping() as schema, function) if callable(function):
            return Tool(_read_tool(schema).schema, function)
    if not callable(given):
        raise UserError(f"A tool is a function or a JSON schema, not {given!r:.60}.")
    if not hasattr(given, "__name__"):
        raise UserError(f"The tool {given!r:.60} has no name. Wrap it in a function.")
    signature = str(inspect.signature(given))  # A closure's types may differ from row to row.
    key = (given.__name__, given.__doc__, signature, getattr(given, "__code__", None))
    if key not in _described:
        _described[key] = json.dumps(_describe(given), ensure_ascii=False)
    return Tool(_described[key], given)


@functools.lru_cache(maxsize=1024)
def _checked_schema(text: str) -> str:
    import jsonschema

    schema = json.loads(text)
    function = schema.get("function", schema)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f'The schema of a tool has a "name", unlike {text:.60}.')
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise UserError(f"The parameters of the tool '{function['name']}' must be an object.")
    try:
        _dialect_of(parameters).check_schema(parameters, format_checker=None)
    except jsonschema.SchemaError as error:
        raise UserError(
            f"The parameters of the tool '{function['name']}' are no JSON schema: {error.message}"
        ) from error
    wrapped = {"type": "function", "function": function}
    return text if "function" in schema else json.dumps(wrapped, ensure_ascii=False)


def _dialect_of(parameters: dict[str, Any]) -> Any:
    """The class of validator that the schema names."""
    import jsonschema

    named = {"$schema": str(parameters.get("$schema"))}
    return jsonschema.validators.validator_for(named, jsonschema.Draft202012Validator)


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    """The schema that transformers gives, which wants a docstring that names every argument."""
    from transformers.utils import chat_template_utils as utils  # Slow to import.

    summary, documented, returned = utils.parse_google_format_docstring(
        inspect.getdoc(function) or ""
    )
    documented = documented or {}
    names = list(inspect.signature(function).parameters)
    arguments = "".join(f"\n    {name}: {documented.get(name) or name}" for name in names)

    @functools.wraps(function)
    def documented_function() -> None: ...

    documented_function.__doc__ = f"{summary or function.__name__}\n\nArgs:{arguments}"
    documented_function.__doc__ += f"\n\nReturns:\n    {returned}" if returned else ""
    try:
        schema = utils.get_json_schema(documented_function)
    except (utils.TypeHintParsingException, utils.DocstringParsingException, NameError) as error:
        raise UserError(f"The tool '{function.__name__}' has no schema: {error}.") from error
    for name, parameter in schema["function"]["parameters"]["properties"].items():
        if not documented.get(name):
            del parameter["description"]
    return schema


@functools.lru_cache(maxsize=1024)
def parameters_of(schemas: tuple[str, ...]) -> Mapping[str, dict[str, Any]]:
    """The JSON schema of each tool's arguments, by its name. A list of them allows no others."""
    by_name = {}
    for schema in schemas:
        function = json.loads(schema)["function"]
        parameters: dict[str, Any] = {"type": "object", "properties": {}}
        parameters |= function.get("parameters") or {}
        is_listed = "properties" in (function.get("parameters") or parameters)
        is_open = not is_listed or bool(parameters.keys() & {"allOf", "anyOf", "oneOf", "$ref"})
        by_name[function["name"]] = {"additionalProperties": is_open} | parameters
        for name, each in parameters["properties"].items():
            if isinstance(each, dict) and each.get("nullable"):  # As transformers has `X | None`.
                parameters["properties"][name] = {"anyOf": [each, {"type": "null"}]}
    return by_name


def find_fault(call: ToolCall, schemas: tuple[str, ...]) -> str:
    """What to tell the model if `call` names no tool or does not fit its schema, or else ""."""
    import jsonschema
    import referencing.exceptions

    tools = parameters_of(schemas)
    if call.name not in tools:
        return f"There is no tool '{call.name:.60}'. The tools are: {', '.join(tools)}."
    # With an empty registry, no `$ref` is fetched from the network.
    validator = _dialect_of(tools[call.name])(tools[call.name], registry=referencing.Registry())
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(call.arguments)))
    except (referencing.exceptions.Unresolvable, re.error):  # That is not the model's fault.
        return ""
    if error is None:
        return ""
    where = "".join(f"{each}: " for each in error.absolute_path)
    return f"Bad arguments for '{call.name}': {where}{error.message}"[:_LONGEST_FAULT]


async def run_tool(call: ToolCall, tools: Sequence[Tool]) -> str:
    """The result of `call` as text. If it is a bad call or the tool raises, the result says so."""
    if fault := find_fault(call, tuple(tool.schema for tool in tools)):
        return f"Error: {fault}"
    function = next(tool.function for tool in tools if tool.name == call.name)
    assert function
    arguments = json.loads(call.arguments)
    try:
        if inspect.iscoroutinefunction(function):
            result = function(**arguments)
        else:  # It may block, and must hold up no other episode.
            result = await asyncio.to_thread(function, **arguments)
        result = await result if inspect.isawaitable(result) else result
    except (UserError, RunError):
        raise
    except Exception as error:
        return f"Error: {type(error).__name__}: {error}"
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # Its keys may be dates, or it may hold itself.
        return str(result)
