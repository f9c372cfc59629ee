"""What the server does for a user: reply with their memory, and rewrite it from their feedback."""

import asyncio
import dataclasses
import json
import secrets
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mage_jax.errors import UserError
from mage_jax.games.protocol import View
from mage_jax.messages import Answer, tell
from mage_jax.rollout.memory import Notepad
from mage_jax.rollout.models import Playing
from mage_jax.rollout.records import MemoryState
from mage_jax.rollout.replies import before_stop, split_reasoning
from mage_jax.serving.engine import Engine
from mage_jax.serving.store import Store
from mage_jax.session.persona import Persona, take_feedback
from mage_jax.tokens.calls import CALL_TOKENS
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import SamplingOptions, Tokens
from mage_jax.tokens.template import END_THINKING, START_THINKING, opens_thinking
from mage_jax.web.completions import Completion, Partial, Refusal

T = TypeVar("T")
MEMORY_BYTES = 2**20
_MOST_CHARACTERS_A_TOKEN = 32
_THINKING_TAIL = 8  # A prompt that opens a think block does so within so many tokens of its end.


@dataclasses.dataclass
class _Presence:
    """A user, for as long as any request of theirs is open. `lock` guards their memory."""

    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    erasures: int = 0


class Service:
    """All its methods run on one event loop. `defaults` are for what a request leaves open."""

    def __init__(
        self,
        persona: Persona,
        codec: Codec,
        engine: Engine,
        store: Store,
        defaults: SamplingOptions,
    ) -> None:
        self._persona, self._codec, self._engine, self._store = persona, codec, engine, store
        self._defaults, self._design = defaults, persona.prompter.new_memory()
        self._disk = ThreadPoolExecutor(1)  # So that waiting for it holds up no reply.
        self._present: weakref.WeakValueDictionary[str, _Presence] = weakref.WeakValueDictionary()

    async def reply(
        self, user: str | None, asked: Completion, report: Callable[[Partial], None]
    ) -> Answer:
        """The model's answer. For a `user`, it has their memory, and joins their open episode."""
        self._check_length(repr(asked.conversation), "messages")
        if user is None or not self._design.remembers:
            return await self._answer((), asked, report)
        presence = self._present.setdefault(user, _Presence())
        erasures = presence.erasures
        answer = await self._answer(await self.memory(user), asked, report)
        if presence.erasures == erasures:  # Or what was just erased would be back.
            told = tell((*asked.conversation.messages, answer.message))
            await self._stored(self._store.add_messages, user, told)
        return answer

    async def take_feedback(self, user: str, feedback: str) -> MemoryState:
        """Ends the user's episode, and returns their new memory once that is on the disk."""
        self._check_length(feedback, "feedback")
        if not self._design.remembers:
            return ()
        presence = self._present.setdefault(user, _Presence())
        async with presence.lock:
            episode = await self._stored(self._store.episode, user)
            player = self._persona.player(await self.memory(user), secrets.randbits(63))
            state = await self._finish(take_feedback(player, episode.events, feedback))
            await self._stored(self._store.set_memory, user, _within_limit(state), episode.last)
        return state

    async def memory(self, user: str) -> MemoryState:
        return await self._stored(self._store.memory, user)

    async def correct(self, user: str, state: Any) -> MemoryState:
        """Replaces the user's memory, provided that its design can show the new one."""
        _within_limit(state)
        try:
            state = self._persona.prompter.new_memory(state).save()
            shown = self.shown(state)
        except (UserError, TypeError) as error:
            raise Refusal(f"That is no state of this memory: {error}", "memory") from error
        most = self._persona.prompter.limit // 2
        if isinstance(self._design, Notepad) and len(self._codec.encode(shown)) > most:
            raise Refusal(
                f"A note may take at most {most} tokens, which is half a prompt.", "memory", 413
            )
        presence = self._present.setdefault(user, _Presence())
        async with presence.lock:
            await self._stored(self._store.set_memory, user, state)
        return state

    async def erase(self, user: str) -> None:
        presence = self._present.setdefault(user, _Presence())
        async with presence.lock:
            presence.erasures += 1
            await self._stored(self._store.erase, user)

    def shown(self, state: MemoryState) -> str:
        """The memory in the words in which a prompt would show it."""
        prompter = self._persona.prompter
        entries = prompter.recall(prompter.new_memory(state), View((), "", (), ""))
        return "\n".join(block for entry in entries for block in entry)

    def close(self) -> None:
        self._disk.shutdown()

    async def _answer(
        self, memory: MemoryState, asked: Completion, report: Callable[[Partial], None]
    ) -> Answer:
        def watch(prompt: Tokens, reply: Tokens) -> None:
            opening = START_THINKING * opens_thinking(self._codec.decode(prompt[-_THINKING_TAIL:]))
            text = self._codec.decode(reply).removeprefix(self._codec.reply_space)
            report(settled(opening + text, asked))

        player = self._persona.player(
            memory, secrets.randbits(63) if asked.seed is None else asked.seed
        )
        answering = player.answer(asked.conversation, asked.constraints)
        is_watched = asked.stream and not (asked.constraints.choices or asked.constraints.required)
        return await self._finish(answering, self._options(asked), watch if is_watched else None)

    async def _finish(self, playing: Playing[T], *how: Any) -> T:
        try:
            return await self._engine.finish(playing, *how)
        finally:  # Training's caches would fill with users' texts, which rarely come twice.
            self._codec.clear_caches()
            self._persona.prompter.clear_caches()

    def _check_length(self, text: str, field: str) -> None:
        """Spares tokenising what could never fit, which would hold everyone up."""
        if len(text) > _MOST_CHARACTERS_A_TOKEN * (limit := self._persona.prompter.limit):
            message = f"'{field}' is far longer than the {limit} tokens of a prompt."
            raise Refusal(message, field, code="context_length_exceeded")

    def _options(self, asked: Completion) -> SamplingOptions | None:
        if asked.options == (None, None, None):
            return None
        pairs = zip(asked.options, self._defaults, strict=True)
        temperature, top_k, top_p = (usual if own is None else own for own, usual in pairs)
        # Dividing by less would overflow, and draws nothing but the best token anyway.
        temperature = temperature if temperature > 1e-5 else 0.0
        return SamplingOptions(temperature, top_k or None, None if top_p == 1 else top_p)

    async def _stored(self, method: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._disk.submit(method, *arguments))


def settled(text: str, asked: Completion) -> Partial:
    """What is sure to start the reply that has begun with `text`, however it goes on.

    So it leaves out half a character, and whatever may turn into a tag, a call or a stop string.
    """
    text = _without_start_of(text.rstrip("\ufffd"), (END_THINKING,))
    if START_THINKING.startswith(text.lstrip()):
        return Partial()
    reasoning, content = split_reasoning(text)
    stop, has_tools = asked.constraints.stop, bool(asked.conversation.tools)
    marks = (*stop, *CALL_TOKENS) if has_tools else stop
    content = _without_start_of(before_stop(content, marks), marks)
    if has_tools:  # Text round a call is trimmed, and some models' calls are bare JSON.
        content = "" if content[:1].isspace() or content[:1] == "{" else content.rstrip()
    return Partial(reasoning, content)


def _without_start_of(text: str, marks: tuple[str, ...]) -> str:
    """`text` less the longest end of it that is an unfinished one of `marks`."""
    for at in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        if any(mark.startswith(text[at:]) and mark != text[at:] for mark in marks):
            return text[:at]
    return text


def _within_limit(state: MemoryState) -> MemoryState:
    if len(json.dumps(state, ensure_ascii=False).encode()) > MEMORY_BYTES:
        message = (
            f"A user's memory may have at most {MEMORY_BYTES:,} bytes. Correct it, or erase it."
        )
        raise Refusal(message, status=413)
    return state
