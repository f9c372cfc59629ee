"""Reads the conversations that a warm start imitates, from a file or from a run's transcripts."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from mage_jax.config.settings import DEFAULT
from mage_jax.errors import UserError
from mage_jax.messages import Conversation, Message, read_message
from mage_jax.tokens.template import Template
from mage_jax.workdir.layout import Workdir

Lesson = tuple[Conversation, Message]  # A prompt, and the reply that is to be learned.
Line = tuple[str, list[Lesson]]  # Where it is in its file, for a message about it, and its lessons.

_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def read_chat_file(path: epath.Path) -> Iterator[Line]:
    """Each line is a conversation, as chat messages, a prompt and its completion, or ShareGPT."""
    return _lines(path, _chat_lessons)


def read_transcripts(workdir: Workdir) -> Iterator[Line]:
    """The turns of each saved meta-episode, less those that were invalid or cut off."""
    prompts, template = workdir.read_settings().prompts, Template(workdir.read_spec().chat)
    may_have_system = prompts.system not in ("", DEFAULT) or bool(prompts.builder)
    forms = [template.around("system", "user")] * may_have_system + [template.around("user")]

    def lessons(row: Any) -> list[Lesson]:
        try:
            return [
                (_asked_in(turn, forms), Message("assistant", (turn["response"],)))
                for turn in row["turns"]
                if not _is_faulty(turn)
            ]
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError("It is not a transcript.") from error

    for path in sorted(workdir.transcripts.glob("*.jsonl")):
        yield from _lines(path, lessons)


def _lines(path: epath.Path, read: Callable[[Any], list[Lesson]]) -> Iterator[Line]:
    try:
        lines = path.read_bytes().decode("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}") from error
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        where = f"Line {number} of {path}"
        try:
            row = json.loads(line)
            json.dumps(row, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
            lessons = read(row)
        except ValueError as error:
            raise UserError(
                f"{where} is not JSON: {getattr(error, 'msg', error)}. Each line must be one whole"
                " JSON value."
            ) from error
        except RecursionError:
            raise UserError(f"{where} is nested too deeply.") from None
        except UserError as error:
            raise UserError(f"{where} cannot be used. {error}") from error
        yield where, lessons


def _chat_lessons(row: Any) -> list[Lesson]:
    """One for each of the assistant's messages, unless it is in the prompt or has the weight 0."""
    row = row if isinstance(row, dict) else {"messages": row}
    context, rest = _stored_messages(row)
    if row.get("system"):
        context = [{"role": "system", "content": row["system"]}, *context]
    stored = [*context, *rest]
    messages, tools = (
        tuple(map(read_message, stored)),
        _tools(row.get("tools") or row.get("functions")),
    )
    roles = [message.role for message in messages]
    if "assistant" not in roles[len(context) :] or "user" not in roles[: roles.index("assistant")]:
        raise UserError(f"It has the roles {roles}, but a user must ask and the assistant reply.")
    lessons = []
    for at in range(len(context), len(messages)):
        if (weight := stored[at].get("weight", stored[at].get("loss"))) not in (None, 0, 1):
            raise UserError(f'A message\'s "weight" is 0 or 1, not {weight!r:.60}.')
        if roles[at] == "assistant" and weight != 0:
            lessons.append((Conversation(messages[:at], tools), messages[at]))
    return lessons


def _stored_messages(row: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The messages that are only read, and those that follow them."""
    if isinstance(row.get("messages"), list):
        return [], row["messages"]
    if isinstance(row.get("conversations"), list):
        return [], list(map(_from_share_gpt, row["conversations"]))
    if all(isinstance(row.get(key), str | list) for key in ("prompt", "completion")):
        return _as_messages(row["prompt"], "user"), _as_messages(row["completion"], "assistant")
    raise UserError(
        'It must hold "messages", or "prompt" and "completion", or ShareGPT\'s "conversations".'
    )


def _as_messages(stored: str | list[Any], role: str) -> list[Any]:
    return [{"role": role, "content": stored}] if isinstance(stored, str) else stored


def _from_share_gpt(stored: Any) -> Any:
    if not isinstance(stored, dict) or not isinstance(speaker := stored.get("from"), str):
        return stored
    if speaker == "function_call" and isinstance(stored.get("value"), str):
        calls = json.loads(stored["value"])
        calls = calls if isinstance(calls, list) else [calls]
        return stored | {"role": "assistant", "tool_calls": calls}
    text = stored.get("value", stored.get("content"))
    return stored | {"role": _SHARE_GPT_ROLES.get(speaker, speaker), "content": text}


def _tools(stored: Any) -> tuple[str, ...]:
    """Data sets often keep the list as JSON inside a string."""
    tools = json.loads(stored) if stored and isinstance(stored, str) else stored or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f'"tools" is a list of JSON schemas, not {tools!r:.60}.')
    return tuple(json.dumps(tool, ensure_ascii=False) for tool in tools)


def _is_faulty(turn: dict[str, Any]) -> bool:
    """The earliest transcripts of format 1 record only the penalty."""
    return turn["invalid"] or turn["cut_off"] if "invalid" in turn else turn["penalty"] > 0


def _asked_in(turn: dict[str, Any], forms: Sequence[Sequence[str]]) -> Conversation:
    """Format 1 records only the prompt's text, from which its template's own has to be taken.

    Args:
      forms: The texts that the template puts round each set of messages that the run could send.
    """
    if "messages" in turn:
        return Conversation(
            tuple(map(read_message, turn["messages"])), _tools(turn.get("tools", []))
        )
    for opening, *between, closing in filter(None, forms):
        text = turn["prompt"].removeprefix(opening).removesuffix(closing)
        if turn["prompt"].startswith(opening) and all(each in text for each in between):
            system, _, user = text.partition(between[0]) if between else ("", "", text)
            return Conversation.asking(user, system=system)
    return Conversation.asking(turn["prompt"])
