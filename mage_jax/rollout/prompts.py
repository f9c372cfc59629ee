"""Words what a model is asked, from stable to changing: the rules, its memory, this episode.

So the prompts of a meta-episode extend each other, and what they share is computed once.
"""

import bisect
import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from mage_jax.config.settings import DEFAULT, PromptSettings, Settings
from mage_jax.errors import UserError, origin
from mage_jax.games.chat.task_set import TaskSet
from mage_jax.games.protocol import View
from mage_jax.messages import Conversation
from mage_jax.rollout.memory import EpisodeLog, History, Memory, Notepad, Shown, load_design
from mage_jax.rollout.records import MemoryState
from mage_jax.rollout.replies import reply_format
from mage_jax.tokens.codec import Codec
from mage_jax.user_code import import_function

Asking = Literal["play", "retry", "reflect"]
Entry = tuple[str, ...]  # The blocks of one earlier episode.

_SAME_OPPONENT = "Your opponent stays the same in every episode."
_SAME_PLAYERS = "The other players stay the same in every episode."
_SAME_START = "Every episode has the same start."
_LAST_WAS_INVALID = "Your last reply held no legal action, and used up a turn. {reason}"


@dataclasses.dataclass(frozen=True)
class Prompt:
    """The text of one prompt. All but `system` is one user message, in which each block is a line.

    Attributes:
      system: The system prompt, or empty for the chat template's own.
      memory: The blocks of each earlier episode, oldest first. They go first if it is too long.
      events: What has happened in this episode.
      ending: The situation, and what the model is asked for.
      chat: In a chat task, the call that is being answered. The blocks open its first user message.
      keeps_memory: Whether the memory stays however long the prompt is, as a notepad must.
    """

    rules: str
    memory: tuple[Entry, ...]
    heading: str
    events: tuple[str, ...]
    ending: tuple[str, ...]
    system: str = ""
    chat: Conversation | None = None
    keeps_memory: bool = False

    def blocks(self) -> list[str]:
        memory = itertools.chain.from_iterable(self.memory)
        return [*_some(self.rules), *memory, *_some(self.heading), *self.events, *self.ending]

    def conversation(self) -> Conversation:
        if self.chat:
            return self.chat.opened_with(tuple(map(_as_line, self.blocks())), self.system)
        return Conversation.asking(*map(_as_line, self.blocks()), system=self.system)

    @property
    def droppable(self) -> int:
        """How many entries `without_oldest` can leave out."""
        return len(self.memory) * (not self.keeps_memory) + len(self.events[1:-1])

    def without_oldest(self, count: int) -> "Prompt":
        """The prompt less `count` entries: memories, and then events from the second on."""
        forgotten = 0 if self.keeps_memory else min(count, len(self.memory))
        events = (*self.events[:1], *self.events[1 + count - forgotten :])
        return dataclasses.replace(self, memory=self.memory[forgotten:], events=events)

    def with_events_cut(self, characters: int) -> "Prompt":
        return dataclasses.replace(self, events=tuple(each[:characters] for each in self.events))


class Described(Protocol):
    """All that prompts need to know of a game."""

    @property
    def rules(self) -> str: ...

    @property
    def seats(self) -> int: ...


class Question(NamedTuple):
    """What a model is asked about `view`.

    Attributes:
      reason: For a retry, why the game refused the last action, if it said.
      request: For a reflection, a memory's own wording in place of `prompts.reflection`.
      chat: A chat task's call, to which only the memory is added.
    """

    asking: Asking
    view: View
    reason: str = ""
    request: str = ""
    chat: Conversation | None = None


class Prompter:
    """Words the prompts of one game under one protocol.

    Attributes:
      limit: The most tokens of a prompt.
      replies: The format of the replies that the prompts ask for.
      wording: The config's templates, with each `{default}` spelt out.
    """

    def __init__(self, game: Described, settings: Settings) -> None:
        self.rollout = rollout = settings.rollout
        self.limit = rollout.prompt_tokens or sys.maxsize
        self.replies = reply_format(rollout)
        self._design = load_design(rollout.memory)
        self.wording = wording = self._spelt_out(settings, game)
        self._rules = wording.rules.format(rules=game.rules.strip())
        self._system = wording.system.format(rules=game.rules.strip())
        self._asking = {
            "play": _some(wording.action),
            "retry": _some(wording.retry, wording.action),
            "reflect": _some(wording.reflection),
        }
        self._entry = functools.lru_cache(maxsize=2**16)(self._word_entry)
        self._builder = None
        if wording.builder:
            self._builder = import_function(wording.builder, "prompts.builder")

    def new_memory(self, state: MemoryState = ()) -> Memory:
        """A seat's memory, of the design that the prompts show."""
        memory = self._design()
        if state != ():
            memory.load(state)
        return memory

    def clear_caches(self) -> None:
        for cached in (self._entry, fit, _as_line):
            cached.cache_clear()

    def recall(self, memory: Memory, view: View) -> tuple[Entry, ...]:
        """What `memory` shows for `view`, in words."""
        return tuple(map(self._entry, memory.show(view)))

    def word(self, question: Question, memory: Memory) -> Prompt:
        """The prompt for `question`, however long it is."""
        asking, view, reason, request, chat = question
        earlier = memory.state if memory.remembers else []
        number = len(earlier) + 1 if isinstance(memory, EpisodeLog) else None
        templates = (
            each if reason else each.replace(" {reason}", "") for each in self._asking[asking]
        )
        actions = ", ".join(view.actions)
        asked = [each.format(actions=actions, episode=number, reason=reason) for each in templates]
        if request:
            asked = [request + self.replies.asks_for_tag]
        prompt = Prompt(
            rules=self._rules,
            memory=self.recall(memory, view),
            heading=self.wording.heading.format(episode=number),
            events=view.events,
            ending=_some(view.situation, *asked),
            system=self._system,
            keeps_memory=isinstance(memory, Notepad),
        )
        if chat:
            heading = prompt.heading if prompt.memory else ""
            prompt = dataclasses.replace(
                prompt, rules="", heading=heading, events=(), ending=(), chat=chat
            )
        kind = "reflect" if asking == "reflect" else "play"
        return self._build(prompt, kind, view, earlier) if self._builder else prompt

    def ask(
        self, question: Question, memory: Memory, codec: Codec, may_cut: bool = False
    ) -> tuple[Conversation, int]:
        """The prompt as `fit` gives it, and how many entries it lacks in all."""

        def fitted() -> tuple[Conversation, int]:
            return fit(self.word(question, memory), codec, self.limit, may_cut)

        conversation, dropped = (
            self._forgetting(memory, fitted) if isinstance(memory, History) else fitted()
        )
        if question.reason and len(codec.encode_prompt(conversation).tokens) > self.limit:
            return self.ask(question._replace(reason=""), memory, codec, may_cut)
        return conversation, dropped

    def _forgetting(
        self, memory: History, fitted: Callable[[], tuple[Conversation, int]]
    ) -> tuple[Conversation, int]:
        """Dropping one episode at each turn would leave no two prompts with a common prefix. So in
        a long meta-episode, a prompt that overflows has `memory` forget its older half, and the
        next ones extend it again. A turn then costs the same however many episodes came before.
        """
        episodes = len(memory.state)
        memory.forgotten = max(memory.forgotten, episodes - self.limit)  # Each takes a token.
        conversation, dropped = fitted()
        shown = episodes - memory.forgotten
        if dropped and shown > 1 and memory.updates >= self.rollout.blocks_after:
            memory.forgotten = episodes - max(1, (shown - dropped + 1) // 2)
            conversation, dropped = fitted()
        return conversation, memory.forgotten + dropped

    def _word_entry(self, shown: Shown) -> Entry:
        if isinstance(shown, str):
            return _some(self.wording.memory.format(note=shown))
        number, past = shown
        heading, note = self.wording.heading.format(episode=number), ""
        if past.note is not None:
            note = self.wording.memory.format(note=past.note, episode=number)
        return (*_some(heading), *past.events, *_some(note))

    def _spelt_out(self, settings: Settings, game: Described) -> PromptSettings:
        memory, prompts, replies = self.new_memory(), settings.prompts, self.replies
        rules, stays = ["{rules}"], memory.remembers and not settings.population.switch_every
        if stays and game.seats > 1:
            rules.append(_SAME_OPPONENT if game.seats == 2 else _SAME_PLAYERS)
        if stays and not self.rollout.redeal:
            rules.append(_SAME_START)
        words = max(1, min(self.rollout.longest_note, replies.note().limit) * 2 // 3)
        request = memory.request.replace("{words}", str(words))
        defaults = {
            "system": "",
            "rules": "\n".join(_some(*rules, "" if isinstance(game, TaskSet) else replies.rule)),
            "heading": memory.heading,
            "memory": memory.label,
            "action": replies.asks_for_action,
            "reflection": request + replies.asks_for_tag if request else replies.asks_for_note,
            "retry": _LAST_WAS_INVALID,
        }
        wording = {name: _fill(getattr(prompts, name), text) for name, text in defaults.items()}
        for name, template in wording.items() if not isinstance(memory, EpisodeLog) else ():
            if "{episode}" in template.replace("{{", ""):
                raise UserError(
                    f"prompts.{name} holds {{episode}}, but rollout.memory={self.rollout.memory}"
                    " does not count episodes."
                )
        return dataclasses.replace(prompts, **wording)

    def _build(self, prompt: Prompt, kind: str, view: View, earlier: MemoryState) -> Prompt:
        """What the user's builder makes of `prompt`, with any lists in it as tuples."""
        assert self._builder
        name = f"prompts.builder '{self.wording.builder}'"
        try:
            built = self._builder(prompt, kind, view, earlier)
        except Exception as error:
            raise UserError(f"{name} failed. {origin(error)}") from error
        if not isinstance(built, Prompt):
            raise UserError(f"{name} must return a mage_jax.Prompt, not {built!r:.80}.")
        for part in (
            built.events,
            built.ending,
            *built.memory,
            (built.rules, built.heading, built.system),
        ):
            if not isinstance(part, tuple | list) or not all(isinstance(x, str) for x in part):
                raise UserError(f"{name} gave {part!r:.80} in place of a tuple of strings.")
        return dataclasses.replace(
            built,
            memory=tuple(map(tuple, built.memory)),
            events=tuple(built.events),
            ending=tuple(built.ending),
        )


@functools.lru_cache(maxsize=1024)
def fit(
    prompt: Prompt, codec: Codec, limit: int, may_cut: bool = False
) -> tuple[Conversation, int]:
    """As much of `prompt` as goes in `limit` tokens, and how many entries it lacks.

    The oldest memory goes first. Then go this episode's events, oldest first, except for the
    first, which often states the task, and the latest. What is left may still be too long.

    Args:
      may_cut: Whether those two are then cut short. It is for a table at which a hosted model's
        words, which no limit of ours bounds, can be in the events.
    """

    def fits(shorter: Prompt) -> bool:
        return len(codec.encode_prompt(shorter.conversation()).tokens) <= limit

    if fits(prompt):
        return prompt.conversation(), 0
    counts = range(prompt.droppable)
    dropped = bisect.bisect_left(counts, True, key=lambda count: fits(prompt.without_oldest(count)))
    least = prompt.without_oldest(dropped)
    if not may_cut or fits(least):
        return least.conversation(), dropped
    lengths = range(1, max(map(len, least.events), default=0))
    kept = bisect.bisect_left(lengths, True, key=lambda size: not fits(least.with_events_cut(size)))
    return least.with_events_cut(kept).conversation(), dropped + 1


@functools.lru_cache(maxsize=8192)  # So that all the prompts which hold a line share one copy.
def _as_line(block: str) -> str:
    return block + "\n"


def _some(*blocks: str) -> tuple[str, ...]:
    """The blocks that are not empty."""
    return tuple(filter(None, blocks))


def _fill(template: str, default: str) -> str:
    """Doubled braces are text, and are passed over."""
    marks = re.compile(r"\{\{|\}\}|" + re.escape(DEFAULT))
    return marks.sub(lambda mark: default if mark[0] == DEFAULT else mark[0], template)
