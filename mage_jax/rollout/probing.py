"""Random play without a model, to learn what a game's prompts look like before a run starts."""

import contextlib
import dataclasses
import random
from collections.abc import Sequence

from mage_jax import seeds
from mage_jax.config.sections.rollout import RolloutSettings
from mage_jax.games.protocol import Game
from mage_jax.rollout.prompts import Prompter, PromptText, encode_choices, encode_prompt
from mage_jax.rollout.records import Recollection
from mage_jax.tokens.chat import Codec


@dataclasses.dataclass(frozen=True)
class ProbedTurn:
    """A prompt that random play came to, and the actions open there (none for a reflection)."""

    wording: PromptText
    actions: tuple[str, ...]


def probe_game(game: Game, rollout: RolloutSettings, episodes: int) -> list[ProbedTurn]:
    """The turns of so many episodes. They depend on the game alone, not on the run's seed."""
    prompter, probed = Prompter(game, rollout), []
    for index in range(episodes):
        rng = random.Random(index)
        memory = (Recollection((), "" if rollout.reflects else None),) * (index % rollout.episodes)
        start = seeds.derive("rehearsal", index)
        with contextlib.closing(game.start(start, held_out=False)) as episode:
            for _ in range(game.seats * game.max_turns):
                if (seat := episode.to_move()) is None:
                    break
                view = episode.view(seat)
                wording = prompter.play(memory, view, after_invalid=not rollout.constrained)
                probed.append(ProbedTurn(wording, view.actions))
                episode.play(rng.choice(view.actions))
            for seat in range(game.seats):
                probed.append(ProbedTurn(prompter.reflect(memory, episode.view(seat)), ()))
    return probed


def check_budgets(probed: Sequence[ProbedTurn], rollout: RolloutSettings, codec: Codec) -> None:
    """Raises `UserError` now if a prompt or an action cannot fit, rather than hours in."""
    for turn in probed:
        if turn.actions or rollout.reflects:
            encode_prompt(turn.wording, codec, rollout.prompt_tokens)
        if turn.actions:
            tagged = [f"<action>{action}</action>" for action in turn.actions]
            replies = turn.actions if rollout.constrained else tagged
            encode_choices(replies, codec, rollout.response_tokens)
