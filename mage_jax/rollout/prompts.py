"""Builds prompts from stable to changing (rules, memory, this episode), so they extend each other.

A prompt is a list of blocks that each end a line. Blocks are encoded one by one, so a shared
stretch of text is always a shared stretch of tokens.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from mage_jax.config.sections.rollout import RolloutSettings
from mage_jax.errors import UserError
from mage_jax.games.protocol import Game, View
from mage_jax.rollout.records import Memory
from mage_jax.tokens.chat import Codec
from mage_jax.tokens.requests import Tokens

_SAME_OPPONENT = "Your opponent stays the same in every episode."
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
class PromptText:
    """The text of one prompt, split by what may be dropped when it is too long."""

    rules: str
    memory: tuple[tuple[str, ...], ...]  # The blocks of each earlier episode, oldest first.
    heading: str
    events: tuple[str, ...]
    ending: tuple[str, ...]

    def blocks(self) -> list[str]:
        memory = itertools.chain.from_iterable(self.memory)
        return [self.rules, *memory, self.heading, *self.events, *self.ending]


class Prompter:
    """Words the prompts of one game under one protocol."""

    def __init__(self, game: Game, rollout: RolloutSettings) -> None:
        self._rollout = rollout
        lines = [game.rules.strip()]
        if rollout.memory != "none" and game.seats == 2:
            lines.append(_SAME_OPPONENT)
        if rollout.memory != "none" and not rollout.redeal:
            lines.append(_SAME_START)
        if rollout.constrained:
            lines.append(_BARE_ACTION)
        self._rules = "\n".join(lines)

    def play(self, memory: Memory, view: View, after_invalid: bool = False) -> PromptText:
        """The prompt that asks for an action."""
        ending = [view.situation] if view.situation else []
        if after_invalid:
            ending.append(_LAST_WAS_INVALID)
        if not self._rollout.constrained:
            ending.append(_TAGGED_ACTION)
        return self._word(memory, view, ending)

    def reflect(self, memory: Memory, view: View) -> PromptText:
        """The prompt that asks for a note about the episode that ended in `view`."""
        ending = [view.situation] if view.situation else []
        ending.append(_BARE_NOTE if self._rollout.constrained else _TAGGED_NOTE)
        return self._word(memory, view, ending)

    def _word(self, memory: Memory, view: View, ending: Sequence[str]) -> PromptText:
        earlier = []
        for number, past in enumerate(memory if self._rollout.memory != "none" else (), start=1):
            events = past.events if self._rollout.memory != "reflection" else ()
            note = () if past.note is None else (f"Your note: {past.note}",)
            earlier.append((f"Episode {number}:", *events, *note))
        heading = f"Episode {len(earlier) + 1}:"
        return PromptText(self._rules, tuple(earlier), heading, tuple(view.events), tuple(ending))


@functools.lru_cache(maxsize=1024)  # Equal prompts become one object, which is also sent only once.
def encode_prompt(wording: PromptText, codec: Codec, limit: int) -> tuple[Tokens, int]:
    """The prompt's tokens, and how many entries were dropped to keep them within `limit`.

    The oldest memory goes first. Then go this episode's events, oldest first, except for the
    first, which often states the task, and the latest.
    """
    for dropped in itertools.count():
        tokens = list(codec.opening)
        for block in wording.blocks():
            tokens += codec.encode(block + "\n")
        tokens += codec.closing
        if len(tokens) <= limit:
            return tuple(tokens), dropped
        if wording.memory:
            wording = dataclasses.replace(wording, memory=wording.memory[1:])
        elif len(wording.events) > 2:
            wording = dataclasses.replace(wording, events=(wording.events[0], *wording.events[2:]))
        else:
            break
    raise UserError(
        f"The rules and one observation take {len(tokens)} tokens, but rollout.prompt_tokens is"
        f" {limit}. Raise it."
    )


def encode_choices(actions: Sequence[str], codec: Codec, limit: int) -> tuple[Tokens, ...]:
    """The response that stands for each action. The stop token tells "up" from "up, left"."""
    choices = tuple((*codec.encode(action), codec.stop_tokens[0]) for action in actions)
    longest = max(map(len, choices))
    if longest > limit:
        raise UserError(
            f"An action takes {longest} tokens, but rollout.response_tokens is {limit}. Raise it."
        )
    return choices
