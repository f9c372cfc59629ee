"""Random play without a model, to learn what a game's prompts look like before a run starts."""

import contextlib
import dataclasses
import random
from collections.abc import Sequence

from mage_jax import seeds
from mage_jax.games.protocol import Game
from mage_jax.rollout.chat import Codec
from mage_jax.rollout.prompts import Prompter, Wording, encode_choices, encode_prompt
from mage_jax.rollout.records import Recollection
from mage_jax.settings import RolloutSettings


@dataclasses.dataclass(frozen=True)
class Scene:
    """A prompt that random play came to, and the actions open there (none for a reflection)."""

    wording: Wording
    actions: tuple[str, ...]


def rehearse(game: Game, rollout: RolloutSettings, episodes: int) -> list[Scene]:
    """The scenes of so many episodes. They depend on the game alone, not on the run's seed."""
    prompter, scenes = Prompter(game, rollout), []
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
                scenes.append(Scene(wording, view.actions))
                episode.play(rng.choice(view.actions))
            for seat in range(game.seats):
                scenes.append(Scene(prompter.reflect(memory, episode.view(seat)), ()))
    return scenes


def check_budgets(scenes: Sequence[Scene], rollout: RolloutSettings, codec: Codec) -> None:
    """Raises `UserError` now if a prompt or an action cannot fit, rather than hours in."""
    for scene in scenes:
        if scene.actions or rollout.reflects:
            encode_prompt(scene.wording, codec, rollout.prompt_tokens)
        if scene.actions:
            tagged = [f"<action>{action}</action>" for action in scene.actions]
            replies = scene.actions if rollout.constrained else tagged
            encode_choices(replies, codec, rollout.response_tokens)
