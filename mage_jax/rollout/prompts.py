"""Builds prompts from stable to changing (rules, memory, this episode), so they extend each other.

A prompt is a list of blocks that each end a line.
"""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Literal

from mage_jax.config.settings import DEFAULT, PromptSettings, RolloutSettings
from mage_jax.errors import UserError, origin
from mage_jax.games.protocol import Game, View
from mage_jax.rollout.records import Memory, Recollection
from mage_jax.tokens.chat import Codec
from mage_jax.tokens.requests import Tokens
from mage_jax.user_code import import_function

Asking = Literal["play", "retry", "reflect"]
Entry = tuple[str, ...]  # The blocks of one earlier episode.
_SAME_OPPONENT = "Your opponent stays the same in every episode."
_SAME_PLAYERS = "The other players stay the same in every episode."
_SAME_START = "Every episode has the same start."
_BARE_ACTION = "Reply with your action alone."
_TAGGED_ACTION = "Think if you need to, then give your action between <action> and </action>."
_LAST_WAS_INVALID = "Your last reply held no legal action, and used up a turn."
_BARE_NOTE = "Write a short note for your next episode."
_TAGGED_NOTE = (
    "That episode is over. Work out what it taught you and what to do differently, then write a"
    " note for your next episode between <remark> and </remark>."
)


@dataclasses.dataclass(frozen=True)
class Prompt:
    """The text of one prompt. All but `system` is one user message, in which each block is a line.

    Attributes:
      system: The system prompt, or empty for the chat template's own.
      memory: The blocks of each earlier episode, oldest first. They go first if it is too long.
      events: What has happened in this episode.
      ending: The situation, and what the model is asked for.
    """

    rules: str
    memory: tuple[Entry, ...]
    heading: str
    events: tuple[str, ...]
    ending: tuple[str, ...]
    system: str = ""

    def blocks(self) -> list[str]:
        memory = itertools.chain.from_iterable(self.memory)
        return [*_some(self.rules), *memory, *_some(self.heading), *self.events, *self.ending]

    def without_oldest(self, count: int) -> "Prompt":
        """The prompt less `count` entries: memories, and then events from the second on."""
        events = (*self.events[:1], *self.events[1 + max(0, count - len(self.memory)) :])
        return dataclasses.replace(self, memory=self.memory[count:], events=events)


class Prompter:
    """Words the prompts of one game under one protocol."""

    def __init__(self, game: Game, rollout: RolloutSettings, prompts: PromptSettings) -> None:
        self._memory = rollout.memory
        self._wording = spelt_out(prompts, rollout, game.seats)
        self._rules = self._wording.rules.format(rules=game.rules.strip())
        self._system = self._wording.system.format(rules=game.rules.strip())
        self._asking = {
            "play": _some(self._wording.action),
            "retry": _some(self._wording.retry, self._wording.action),
            "reflect": _some(self._wording.reflection),
        }
        self._builder = None
        if prompts.builder:
            self._builder = import_function(prompts.builder, "prompts.builder")

    def play(self, memory: Memory, view: View, after_invalid: bool = False) -> Prompt:
        """The prompt that asks for an action."""
        kind: Asking = "retry" if after_invalid else "play"
        return self.word(kind, view, memory, self.entries(memory))

    def reflect(self, memory: Memory, view: View) -> Prompt:
        """The prompt that asks for a note about the episode that ended in `view`."""
        return self.word("reflect", view, memory, self.entries(memory))

    def entries(self, memory: Sequence[Recollection], first: int = 0) -> list[Entry]:
        """The blocks of each episode of `memory` from index `first` on."""
        wording, entries = self._wording, []
        for number, past in enumerate(memory[first:] if self._memory != "none" else (), first + 1):
            events = past.events if self._memory != "reflection" else ()
            note = (
                "" if past.note is None else wording.memory.format(note=past.note, episode=number)
            )
            entries.append((*_some(wording.heading.format(episode=number)), *events, *_some(note)))
        return entries

    def word(
        self, asking: Asking, view: View, memory: Sequence[Recollection], shown: Sequence[Entry]
    ) -> Prompt:
        """The prompt for the episode after `memory`, of which it holds the entries `shown`."""
        memory = memory if self._memory != "none" else ()
        number, actions = len(memory) + 1, ", ".join(view.actions)
        asked = (each.format(actions=actions, episode=number) for each in self._asking[asking])
        heading = self._wording.heading.format(episode=number)
        ending = _some(view.situation, *asked)
        prompt = Prompt(self._rules, tuple(shown), heading, view.events, ending, self._system)
        kind = "reflect" if asking == "reflect" else "play"
        return self._build(prompt, kind, view, memory) if self._builder else prompt

    def _build(
        self, prompt: Prompt, kind: str, view: View, memory: Sequence[Recollection]
    ) -> Prompt:
        """What the user's builder makes of `prompt`, with any lists in it as tuples."""
        assert self._builder
        name = f"prompts.builder '{self._wording.builder}'"
        try:
            built = self._builder(prompt, kind, view, memory)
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


def _some(*blocks: str) -> tuple[str, ...]:
    """The blocks that are not empty."""
    return tuple(filter(None, blocks))


@functools.lru_cache(maxsize=1024)  # Equal prompts become one object, which is also sent only once.
def encode_prompt(prompt: Prompt, codec: Codec, limit: int) -> tuple[Tokens, int]:
    """The prompt's tokens, and how many entries were dropped to keep them within `limit`.

    The oldest memory goes first. Then go this episode's events, oldest first, except for the
    first, which often states the task, and the latest.
    """

    def without(count: int) -> Tokens:
        return codec.encode_lines(prompt.system, prompt.without_oldest(count).blocks())

    tokens, dropped = codec.encode_lines(prompt.system, prompt.blocks()), 0
    if len(tokens) > limit:
        counts = range(len(prompt.memory) + len(prompt.events[1:-1]))
        dropped = bisect.bisect_left(counts, True, key=lambda count: len(without(count)) <= limit)
        tokens = without(dropped)
    if len(tokens) <= limit:
        return tokens, dropped
    raise UserError(
        f"The rules and one observation take {len(tokens)} tokens, but rollout.prompt_tokens is"
        f" {limit}. Raise it."
    )


def spelt_out(prompts: PromptSettings, rollout: RolloutSettings, seats: int) -> PromptSettings:
    """`prompts` with each `{default}` replaced by the wording for this protocol."""
    rules = ["{rules}"]
    if rollout.memory != "none" and seats > 1:
        rules.append(_SAME_OPPONENT if seats == 2 else _SAME_PLAYERS)
    if rollout.memory != "none" and not rollout.redeal:
        rules.append(_SAME_START)
    if rollout.constrained:
        rules.append(_BARE_ACTION)
    defaults = {
        "system": "",
        "rules": "\n".join(rules),
        "heading": "Episode {episode}:",
        "memory": "Your note: {note}",
        "action": "" if rollout.constrained else _TAGGED_ACTION,
        "reflection": _BARE_NOTE if rollout.constrained else _TAGGED_NOTE,
        "retry": _LAST_WAS_INVALID,
    }
    wording = {name: _fill(getattr(prompts, name), text) for name, text in defaults.items()}
    return dataclasses.replace(prompts, **wording)


def _fill(template: str, default: str) -> str:
    """Doubled braces are text, and are passed over."""
    marks = re.compile(r"\{\{|\}\}|" + re.escape(DEFAULT))
    return marks.sub(lambda mark: default if mark[0] == DEFAULT else mark[0], template)
