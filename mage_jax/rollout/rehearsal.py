"""Random play without a model, to learn what a game's prompts look like before a run starts."""

import contextlib
import dataclasses
import random
from collections.abc import Sequence

from mage_jax import seeds
from mage_jax.config.settings import PromptSettings, RolloutSettings
from mage_jax.games.episodes import random_moves
from mage_jax.games.protocol import Game, View
from mage_jax.rollout.prompts import Prompt, Prompter, encode_prompt
from mage_jax.rollout.records import Recollection, TurnKind
from mage_jax.rollout.replies import reply_format
from mage_jax.tokens.chat import Codec

_MOST_CHARACTERS = 12_000_000  # Of prompts in all, which grow with the square of a game's length.


@dataclasses.dataclass(frozen=True)
class ProbedTurn:
    """A prompt that random play came to, the view behind it, and the action that it then took."""

    kind: TurnKind
    prompt: Prompt
    view: View
    action: str = ""


def probe_game(
    game: Game, rollout: RolloutSettings, prompts: PromptSettings, episodes: int
) -> list[ProbedTurn]:
    """The turns of so many episodes, or of fewer in a long game.

    They depend on the game alone, not on the run's seed.
    """
    prompter, probed, characters = Prompter(game, rollout, prompts), [], 0
    for index in range(episodes):
        rng = random.Random(index)
        memory = (Recollection((), "" if rollout.reflects else None),) * (index % rollout.episodes)
        task = game.with_task(seeds.derive("rehearsal", "task", index), False)
        with contextlib.closing(task.start(seeds.derive("rehearsal", index), False)) as episode:
            for move in random_moves(game, episode, rng):
                prompt = prompter.play(memory, move.view, after_invalid=not rollout.constrained)
                probed.append(ProbedTurn("play", prompt, move.view, move.action or ""))
                characters += sum(map(len, prompt.blocks()))
                if characters > _MOST_CHARACTERS:
                    break
            for view in map(episode.view, range(game.seats)):
                probed.append(ProbedTurn("reflect", prompter.reflect(memory, view), view))
        if characters > _MOST_CHARACTERS:
            break
    return probed


def check_budgets(probed: Sequence[ProbedTurn], rollout: RolloutSettings, codec: Codec) -> None:
    """Raises `UserError` now if a prompt or an action cannot fit, rather than hours in."""
    replies = reply_format(rollout, codec)
    for turn in probed:
        if turn.kind == "play":
            encode_prompt(turn.prompt, codec, rollout.prompt_tokens)
            replies.ask_action(turn.view.actions)
            for action in turn.view.actions:
                replies.spell_action(action)
        elif rollout.reflects:
            encode_prompt(turn.prompt, codec, rollout.prompt_tokens)
            replies.ask_note()
