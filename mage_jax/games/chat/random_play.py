"""Random replies that are well formed, for a scripted warm start and for `prompts`."""

import json
import random
import re
from collections.abc import Sequence
from typing import Any

from mage_jax.messages import Conversation, Message, ToolCall
from mage_jax.tools import parameters_of


def random_message(
    conversation: Conversation, choices: Sequence[str], rng: random.Random
) -> Message:
    """One of the `choices`, or a call of any tool. After a result, it is as likely to end."""
    tools, last = parameters_of(conversation.tools), conversation.messages[-1]
    if choices or not tools or (last.role == "tool" and rng.random() < 0.5):
        return Message("assistant", (rng.choice(choices or ["Done."]),))
    name = rng.choice(list(tools))
    arguments = _random_value(tools[name], re.findall(r"\w+", last.text) or ["x"], rng)
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False))
    return Message("assistant", ("",), tool_calls=(call,))


def _random_value(schema: Any, words: Sequence[str], rng: random.Random) -> Any:
    """A value of the schema's type. Finer limits may make it a bad call, which is not learned."""
    match schema:
        case {"enum": options}:
            return rng.choice(options)
        case {"anyOf": [first, *_]}:
            return _random_value(first, words, rng)
        case {"type": "object"}:
            known = schema.get("properties", {})
            required = schema.get("required", ())
            return {name: _random_value(known.get(name), words, rng) for name in required}
        case {"type": "array"}:
            return [_random_value(schema.get("items"), words, rng)]
        case {"type": "integer" | "number"}:
            return rng.randrange(10)
        case {"type": "boolean"}:
            return rng.random() < 0.5
    return rng.choice(words)
