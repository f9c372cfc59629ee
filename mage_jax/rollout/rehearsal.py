"""Random play without a model, to learn what a game's prompts look like before a run starts."""

import contextlib
import dataclasses
import random
from collections.abc import Sequence

from mage_jax import seeds
from mage_jax.games.episodes import random_moves
from mage_jax.games.protocol import Game, View
from mage_jax.rollout.models import SampledModel
from mage_jax.rollout.prompts import Asking, Prompt, Prompter, fit
from mage_jax.rollout.records import Recollection, TurnKind
from mage_jax.tokens.codec import Codec

_MOST_CHARACTERS = 12_000_000  # Of prompts in all, which grow with the square of a game's length.


@dataclasses.dataclass(frozen=True)
class RehearsedTurn:
    """A prompt that random play came to, the view behind it, and the action that it then took."""

    kind: TurnKind
    prompt: Prompt
    view: View
    action: str = ""


def rehearse(game: Game, prompter: Prompter, episodes: int) -> list[RehearsedTurn]:
    """The turns of so many episodes, or of fewer in a long game.

    They depend on the game alone, not on the run's seed.
    """
    turns, characters = [], 0
    longest: Asking = "retry" if prompter.replies.is_free else "play"
    blank = Recollection((), "" if prompter.new_memory.reflects else None)
    for index in range(episodes):
        memory = prompter.new_memory([blank] * (index % prompter.rollout.episodes))
        task = game.with_task(seeds.derive("rehearsal", "task", index), False)
        with contextlib.closing(task.start(seeds.derive("rehearsal", index), False)) as episode:
            for move in random_moves(game, episode, random.Random(index)):
                prompt = prompter.word(longest, move.view, memory)
                turns.append(RehearsedTurn("play", prompt, move.view, move.action or ""))
                characters += sum(map(len, prompt.blocks()))
                if characters > _MOST_CHARACTERS:
                    break
            for view in map(episode.view, range(game.seats)):
                turns.append(RehearsedTurn("reflect", prompter.word("reflect", view, memory), view))
        if characters > _MOST_CHARACTERS:
            break
    return turns


def check_budgets(turns: Sequence[RehearsedTurn], prompter: Prompter, codec: Codec) -> None:
    """Raises `UserError` now if a prompt or an action cannot fit, rather than hours in."""
    replies, limit = prompter.replies, prompter.rollout.prompt_tokens
    model = SampledModel("", codec, limit)
    for turn in turns:
        if turn.kind == "play" or prompter.new_memory.reflects:
            conversation, _ = fit(turn.prompt, codec, limit)
            form = replies.action(turn.view.actions) if turn.kind == "play" else replies.note()
            model.request(conversation, form, 0)
            for action in form.options:
                form.spell(action, codec, codec.encode_prompt(conversation).thinking)
