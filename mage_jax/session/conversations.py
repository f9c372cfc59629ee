"""Reads the conversations that a warm start imitates, from a file or from a run's transcripts."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from mage_jax.errors import UserError
from mage_jax.tokens.chat import ChatFormat
from mage_jax.workdir.layout import Workdir


@dataclasses.dataclass(frozen=True)
class Conversation:
    """`messages` are the user's and the assistant's in turn, and end with the assistant's."""

    system: str
    messages: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Line:
    """The conversations of one line of a file, and `where` it is, for a message about it."""

    where: str
    conversations: tuple[Conversation, ...]


def read_chat_file(path: epath.Path) -> Iterator[Line]:
    """Each line is `{"messages": [{"role": …, "content": …}, …]}`, or that list alone."""
    for where, row in _rows(path):
        messages = row.get("messages") if isinstance(row, dict) else row
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise UserError(
                f'{where} must hold "messages": a list of objects whose "role" and "content" are'
                " text."
            )
        has_system = bool(messages) and messages[0]["role"] == "system"
        system, rest = messages[0]["content"] if has_system else "", messages[has_system:]
        roles = [message["role"] for message in rest]
        if not rest or roles != ["user", "assistant"] * (len(rest) // 2):
            raise UserError(
                f"{where} has the roles {roles}. After any system message, user and assistant must"
                " take turns, and the assistant must come last."
            )
        yield Line(where, (Conversation(system, tuple(each["content"] for each in rest)),))


def read_transcripts(workdir: Workdir) -> Iterator[Line]:
    """The turns of each saved meta-episode, less those that were invalid or cut off."""
    workdir.read_settings()  # Says so if there is no run.
    chat = workdir.read_spec().chat
    for path in sorted(workdir.transcripts.glob("*.jsonl")):
        for where, row in _rows(path):
            try:
                sound = [turn for turn in row["turns"] if not _is_faulty(turn)]
                yield Line(where, tuple(_untemplated(turn, chat) for turn in sound))
            except (KeyError, TypeError) as error:
                raise UserError(f"{where} is not a transcript.") from error


def _rows(path: epath.Path) -> Iterator[tuple[str, Any]]:
    try:
        lines = path.read_bytes().decode("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 text: {error}") from error
    for number, line in enumerate(lines, start=1):
        if line.strip():
            where = f"Line {number} of {path}"
            try:
                row = json.loads(line)
                json.dumps(row, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
            except ValueError as error:
                raise UserError(
                    f"{where} is not JSON: {getattr(error, 'msg', error)}. Each line must be one"
                    " whole JSON value."
                ) from error
            yield where, row


def _is_message(message: Any) -> bool:
    keys = ("role", "content")
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in keys)


def _is_faulty(turn: dict[str, Any]) -> bool:
    """Transcripts of the first release record only the penalty."""
    return turn["invalid"] or turn["cut_off"] if "invalid" in turn else turn["penalty"] > 0


def _untemplated(turn: dict[str, Any], chat: ChatFormat) -> Conversation:
    """The turn without its run's chat template, so that another model can take it in its own."""
    system, message = "", turn["prompt"].removesuffix(chat.closing)
    if chat.opening and message.startswith(chat.opening):
        message = message.removeprefix(chat.opening)
    elif chat.around_system and chat.around_system[1] in message:
        before, after = chat.around_system
        system, _, message = message.removeprefix(before).partition(after)
    return Conversation(system, (message, turn["response"]))
