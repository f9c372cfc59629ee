"""Random play without a model, to learn what a game's prompts look like before a run starts."""

import contextlib
import dataclasses
import random
from collections.abc import Sequence

from mage_jax import seeds
from mage_jax.games.chat.task_set import TaskSet
from mage_jax.games.episodes import at_once, random_moves
from mage_jax.games.protocol import Game, View
from mage_jax.rollout.memory import EpisodeLog, History, Memory
from mage_jax.rollout.models import SampledModel
from mage_jax.rollout.prompts import Asking, Entry, Prompt, Prompter, Question
from mage_jax.rollout.records import TurnKind
from mage_jax.tokens.codec import Codec

_MOST_CHARACTERS = 12_000_000  # Of prompts in all, which grow with the square of a game's length.
_CHAT_PROMPT_TOKENS = 256  # A first guess.


@dataclasses.dataclass(frozen=True)
class RehearsedTurn:
    """A prompt that random play came to, the view behind it, and the action that it then took."""

    kind: TurnKind
    prompt: Prompt
    view: View
    action: str = ""


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The most tokens that random play came to.

    Attributes:
      prompt: With the memory of all the earlier episodes.
      least_prompt: With all dropped that can be.
    """

    prompt: int
    least_prompt: int
    reply: int


def rehearse(
    game: Game, prompter: Prompter, episodes: int, recalling: bool = True
) -> list[RehearsedTurn]:
    """The turns of so many episodes, or of fewer in a long game.

    They depend on the game alone, not on the run's seed.

    Args:
      recalling: Whether memory holds what the earlier episodes were, or only that there were any.
    """
    turns: list[RehearsedTurn] = []
    if isinstance(game, TaskSet):  # Its code may be slow or have effects, and its sizes can grow.
        return turns
    characters = 0
    longest: Asking = "retry" if prompter.replies.is_free else "play"
    for index in range(episodes):
        if index % prompter.rollout.episodes == 0:
            memory = prompter.new_memory()
        task = game.with_task(seeds.derive("rehearsal", "task", index), False)
        with contextlib.closing(task.start(seeds.derive("rehearsal", index), False)) as episode:
            for move in random_moves(game, episode, random.Random(index)):
                prompt = prompter.word(Question(longest, move.view), memory)
                turns.append(RehearsedTurn("play", prompt, move.view, move.action or ""))
                characters += sum(map(len, prompt.blocks()))
                if characters > _MOST_CHARACTERS:
                    break
            for view in map(episode.view, range(game.seats)):
                prompt = prompter.word(Question("reflect", view), memory)
                turns.append(RehearsedTurn("reflect", prompt, view))
        if characters > _MOST_CHARACTERS:
            break
        if recalling or not isinstance(memory, EpisodeLog):
            note = next(iter(game.notes(view).values()), "")
            turns += _remember(memory, view, note, prompter)
        else:
            _remember(memory, dataclasses.replace(view, events=()), "", prompter)
    return turns


def _remember(memory: Memory, view: View, note: str, prompter: Prompter) -> list[RehearsedTurn]:
    """Updates `memory` as if the model always wrote `note`, and returns any requests of its own."""
    turns = []

    async def ask(request: str = "", /) -> str:
        if request:
            prompt = prompter.word(Question("reflect", view, request=request), memory)
            turns.append(RehearsedTurn("reflect", prompt, view))
        return note

    at_once(memory.update(view, ask))
    return turns


def measure(
    turns: Sequence[RehearsedTurn], prompter: Prompter, codec: Codec, episodes: int
) -> Lengths:
    """The lengths in a meta-episode of so many `episodes` like those of `turns`.

    Raises `UserError` now if a prompt or an action cannot fit, rather than hours in.
    """

    def tokens(prompt: Prompt) -> int:
        return len(codec.encode_prompt(prompt.conversation()).tokens)

    if not turns:
        return Lengths(_CHAT_PROMPT_TOKENS, 1, prompter.rollout.longest_reply)
    replies, model = prompter.replies, SampledModel("", codec, prompter.limit)
    memory = prompter.new_memory()
    asked = [turn for turn in turns if turn.kind == "play" or memory.reflects]
    least = reply = 1
    for turn in asked:
        conversation = turn.prompt.without_oldest(turn.prompt.droppable).conversation()
        form = replies.action(turn.view.actions) if turn.kind == "play" else replies.note()
        request = model.request(conversation, form, 0)
        thinking = codec.encode_prompt(conversation).thinking
        spelt = [len(form.spell(action, codec, thinking)) for action in form.options]
        least = max(least, len(request.prompt))
        reply = max(reply, *spelt) if spelt and not replies.is_free else max(reply, form.limit)

    alone = [dataclasses.replace(turn.prompt, memory=()) for turn in asked]
    entries = [sum(len(codec.encode(f"{block}\n")) for block in entry) for entry in _entries(turns)]
    longest = tokens(max(alone, key=lambda each: sum(map(len, each.blocks())))) if alone else 1
    shown = episodes - 1
    if not isinstance(memory, History):
        shown = min(shown, max(len(turn.prompt.memory) for turn in turns))
    note = (
        prompter.rollout.longest_note if memory.reflects and not isinstance(memory, History) else 0
    )
    return Lengths(longest + shown * (max(entries, default=0) + note), least, reply)


def _entries(turns: Sequence[RehearsedTurn]) -> set[Entry]:
    return {entry for turn in turns for entry in turn.prompt.memory}
