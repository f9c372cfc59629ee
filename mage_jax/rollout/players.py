"""The two ways to fill a seat: a model with its memory, or a script."""

import dataclasses
import random
from collections.abc import Generator
from typing import Literal, TypeVar

from mage_jax import seeds
from mage_jax.config.sections.rollout import RolloutSettings
from mage_jax.games.protocol import Episode, IllegalAction, Opponent, View
from mage_jax.rollout import parsing
from mage_jax.rollout.prompts import Prompter, PromptText, encode_choices, encode_prompt
from mage_jax.rollout.records import Memory, Recollection, Turn
from mage_jax.tokens.chat import Codec
from mage_jax.tokens.requests import Request, Response, Tokens

T = TypeVar("T")
Playing = Generator[Request, Response, T]  # Pauses whenever it needs the sampler.


class ScriptedPlayer:
    """Plays an `Opponent`. It takes no turns that could be trained, and remembers nothing."""

    def __init__(self, script: Opponent, seed: int, episode: int) -> None:
        self.turns: list[Turn] = []
        self.memory: Memory = ()
        self._script = script
        self._seed = seed
        self._episode = episode
        self._rng: random.Random | None = None

    def act(self, episode: Episode, seat: int) -> Playing[None]:
        yield from ()
        episode.play(self._script.act(episode, self._random()))

    def _random(self) -> random.Random:
        if self._script.deterministic:
            return _UNUSED_RNG
        if self._rng is None:
            self._rng = random.Random(seeds.derive(self._seed, self._episode))
        return self._rng

    def pay(self, reward: float) -> None:
        """A script learns nothing from its reward."""

    def remember(self, view: View) -> Playing[None]:
        yield from ()
        self._episode, self._rng = self._episode + 1, None


_UNUSED_RNG = random.Random(0)  # Seeding costs more than most scripted moves.


@dataclasses.dataclass
class ModelPlayer:
    """Plays a policy through the sampler, from its own view and with its own memory."""

    policy: str
    seed: int
    rollout: RolloutSettings
    prompter: Prompter
    codec: Codec
    memory: Memory = ()
    turns: list[Turn] = dataclasses.field(default_factory=list)
    _paid: float = 0.0
    _failed: bool = False

    def act(self, episode: Episode, seat: int) -> Playing[None]:
        """Takes one turn, which changes nothing if the response holds no legal action."""
        view, limit = episode.view(seat), self.rollout.response_tokens
        wording = self.prompter.play(self.memory, view, after_invalid=self._failed)
        if self.rollout.constrained:
            choices = encode_choices(view.actions, self.codec, limit)
            turn = yield from self._ask("play", view.anchor, wording, limit, choices)
            episode.play(view.actions[choices.index(turn.response.tokens)])
        else:
            turn = yield from self._ask("play", view.anchor, wording, limit)
            action = self._read(turn.response, "action")
            self._failed = action is None or not _try(episode, action, view)
            turn = self._penalise(turn, invalid=self._failed)
        self.turns.append(turn)

    def pay(self, reward: float) -> None:
        """Credits the latest turn with all of the episode's `reward` that is not yet paid."""
        if reward != self._paid and self.turns and self.turns[-1].kind == "play":
            turn = self.turns[-1]
            if turn.episode == len(self.memory) + 1:
                self.turns[-1] = dataclasses.replace(turn, reward=turn.reward + reward - self._paid)
                self._paid = reward

    def remember(self, view: View) -> Playing[None]:
        """Adds a finished episode to memory, with a reflection if the memory mode has them."""
        note = (yield from self._reflect(view)) if self.rollout.reflects else None
        self.memory = (*self.memory, Recollection(view.events, note))
        self._paid, self._failed = 0.0, False

    def _reflect(self, view: View) -> Playing[str]:
        wording = self.prompter.reflect(self.memory, view)
        note: str | None
        if self.rollout.constrained:
            turn = yield from self._ask("reflect", "reflect", wording, self.rollout.note_tokens)
            note = self.codec.decode(turn.response.tokens)
        else:
            turn = yield from self._ask("reflect", "reflect", wording, self.rollout.response_tokens)
            note = self._read(turn.response, "remark")
            turn = self._penalise(turn, invalid=note is None)
        self.turns.append(turn)
        return (note or "")[: self.rollout.note_characters]

    def _ask(
        self,
        kind: Literal["play", "reflect"],
        anchor: str,
        wording: PromptText,
        limit: int,
        choices: tuple[Tokens, ...] = (),
    ) -> Playing[Turn]:
        number = len(self.memory) + (1 if kind == "play" else 2)
        prompt, dropped = encode_prompt(wording, self.codec, self.rollout.prompt_tokens)
        seed = seeds.derive(self.seed, number, len(self.turns))
        request = Request(prompt, self.policy, seed, limit, choices)
        return Turn(number, kind, anchor, request, (yield request), dropped=dropped)

    def _read(self, response: Response, tag: str) -> str | None:
        opening = "<think>" if self.codec.opens_reasoning else ""
        return parsing.read_tag(opening + self.codec.decode(response.tokens), tag)

    def _penalise(self, turn: Turn, invalid: bool) -> Turn:
        tokens = turn.response.tokens
        excess = max(0.0, 2 * len(tokens) / turn.request.limit - 1)
        penalty = self.rollout.invalid_penalty * invalid + self.rollout.length_penalty * excess
        cut_off = tokens[-1] not in self.codec.stop_tokens
        return dataclasses.replace(turn, penalty=penalty, invalid=invalid, cut_off=cut_off)


def _try(episode: Episode, action: str, view: View) -> bool:
    try:
        episode.play(parsing.spell_as_listed(action, view.actions))
    except IllegalAction:
        return False
    return True
