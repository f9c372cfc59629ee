"""The ways to fill a seat: a model with its memory, a script, or a stand-in for the model."""

import dataclasses
import random
from collections.abc import Generator, Sequence
from typing import TypeVar

from mage_jax import seeds
from mage_jax.errors import unknown
from mage_jax.games.protocol import Episode, Game, IllegalAction, Opponent, View
from mage_jax.rollout import parsing
from mage_jax.rollout.prompts import Prompt, Prompter, encode_prompt
from mage_jax.rollout.records import Memory, Recollection, Turn, TurnKind
from mage_jax.rollout.replies import ReplyFormat, Segments
from mage_jax.tokens.requests import Request, Response, given_response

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
    prompter: Prompter
    replies: ReplyFormat
    memory: Memory = ()
    turns: list[Turn] = dataclasses.field(default_factory=list)
    _paid: float = 0.0
    _failed: bool = False

    def act(self, episode: Episode, seat: int) -> Playing[None]:
        """Takes one turn, which changes nothing if the response holds no legal action."""
        view = episode.view(seat)
        prompt = self.prompter.play(self.memory, view, after_invalid=self._failed)
        turn = yield from self._ask("play", view, prompt, self.replies.ask_action(view.actions))
        action = self.replies.read_action(turn.response, view.actions)
        self._failed = action is None or not self._try(episode, action, view)
        self.turns.append(self._penalise(turn, invalid=self._failed))

    def pay(self, reward: float) -> None:
        """Credits the latest turn with all of the episode's `reward` that is not yet paid."""
        if reward != self._paid and self.turns and self.turns[-1].kind == "play":
            turn = self.turns[-1]
            if turn.episode == len(self.memory) + 1:
                self.turns[-1] = dataclasses.replace(turn, reward=turn.reward + reward - self._paid)
                self._paid = reward

    def remember(self, view: View) -> Playing[None]:
        """Adds a finished episode to memory, with a reflection if the memory mode has them."""
        note = (yield from self._reflect(view)) if self.replies.rollout.reflects else None
        self.memory = (*self.memory, Recollection(view.events, note))
        self._paid, self._failed = 0.0, False

    def respond(self, request: Request, kind: TurnKind, view: View) -> Playing[Response]:
        """Has the sampler answer `request`."""
        return (yield request)

    def _reflect(self, view: View) -> Playing[str]:
        prompt = self.prompter.reflect(self.memory, view)
        turn = yield from self._ask("reflect", view, prompt, self.replies.ask_note())
        note = self.replies.read_note(turn.response)
        self.turns.append(self._penalise(turn, invalid=note is None))
        return (note or "")[: self.replies.rollout.note_characters]

    def _ask(self, kind: TurnKind, view: View, prompt: Prompt, segments: Segments) -> Playing[Turn]:
        number = len(self.memory) + (1 if kind == "play" else 2)
        limit = self.replies.rollout.prompt_tokens
        tokens, dropped = encode_prompt(prompt, self.replies.codec, limit)
        seed = seeds.derive(self.seed, number, len(self.turns))
        request = Request(tokens, self.policy, seed, segments)
        response = yield from self.respond(request, kind, view)
        anchor = view.anchor if kind == "play" else kind
        return Turn(number, kind, anchor, request, response, dropped=dropped)

    def _try(self, episode: Episode, action: str, view: View) -> bool:
        try:
            episode.play(parsing.spell_as_listed(action, view.actions))
        except IllegalAction:
            if self.replies.rollout.constrained:  # The game has refused an action that it listed.
                raise
            return False
        return True

    def _penalise(self, turn: Turn, invalid: bool) -> Turn:
        rollout = self.replies.rollout
        if rollout.constrained:
            return turn
        excess = max(0.0, 2 * len(turn.response.tokens) / rollout.response_tokens - 1)
        penalty = rollout.invalid_penalty * invalid + rollout.length_penalty * excess
        cut_off = turn.response.cut_off
        return dataclasses.replace(turn, penalty=penalty, invalid=invalid, cut_off=cut_off)


@dataclasses.dataclass(kw_only=True)
class DemonstratingPlayer(ModelPlayer):
    """Gets a model's prompts, and answers them with random actions and the game's own notes."""

    game: Game
    sorts: tuple[str, ...]

    def respond(self, request: Request, kind: TurnKind, view: View) -> Playing[Response]:
        yield from ()
        rng = random.Random(request.seed)
        if kind == "play":
            return given_response(self.replies.spell_action(rng.choice(view.actions)))
        note = rng.choice(scripted_notes(self.game, view, self.sorts))
        return given_response(self.replies.spell_note(note))


def scripted_notes(game: Game, view: View, sorts: Sequence[str]) -> list[str]:
    """The game's notes of these `sorts` about a finished episode; with no sorts, all of them."""
    notes = game.notes(view)
    for sort in sorts:
        if sort not in notes:
            raise unknown("sort of note", sort, notes)
    return [notes[sort] for sort in sorts or notes]
