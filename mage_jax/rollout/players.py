"""The ways to fill a seat: a model with its memory, a script, or a stand-in for the model."""

import abc
import contextlib
import dataclasses
import random
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeVar

from mage_jax import seeds
from mage_jax.errors import unknown
from mage_jax.games.protocol import (
    AdaptiveOpponent,
    Episode,
    Game,
    IllegalAction,
    Opponent,
    View,
    ready,
)
from mage_jax.games.registry import RandomOpponent
from mage_jax.rollout.memory import Recall
from mage_jax.rollout.prompts import Asking, Prompter
from mage_jax.rollout.records import (
    ChatRequest,
    ChatResponse,
    Memory,
    Recollection,
    Turn,
    TurnKind,
)
from mage_jax.rollout.replies import (
    ReplyFormat,
    Segments,
    as_message,
    read_tag,
    spell_as_listed,
    without_turn_marks,
)
from mage_jax.tokens.chat import END_THINKING
from mage_jax.tokens.requests import Request, Response, given_response

T = TypeVar("T")
# Pauses at each request, and is sent its `Response` or `ChatResponse`.
Playing = Generator[Request | ChatRequest, Any, T]


class Player(abc.ABC):
    """Fills one seat for one meta-episode. Only a language model has `turns` and `memory`."""

    turns: Sequence[Turn] = ()

    @property
    def memory(self) -> Memory:
        return ()

    @abc.abstractmethod
    def act(self, episode: Episode, seat: int) -> Playing[None]:
        """Takes one turn."""

    def share_draws(self, seed: int, shift: float) -> None:  # noqa: B027
        """Is told to sample with the uniform numbers of its group's `seed`, plus `shift`."""

    def pay(self, reward: float) -> None:  # noqa: B027
        """Is told the episode's reward so far."""

    def look_back(self, episode: Episode, seat: int) -> None:  # noqa: B027
        """Is shown an episode that another will follow, before it is closed."""

    def remember(self, view: View) -> Playing[None]:
        """Is given its last view of that episode."""
        yield from ()


class ReplayingPlayer(Player):
    """Sends the actions that the agent once sent, whether or not the game took them."""

    def __init__(self, actions: Iterable[str | None]) -> None:
        self._actions = iter(actions)

    def act(self, episode: Episode, seat: int) -> Playing[None]:
        yield from ()
        if (action := next(self._actions)) is None:
            episode.play_nothing()
            return
        with contextlib.suppress(IllegalAction):
            episode.play(action)


class ScriptedPlayer(Player):
    """Plays an `Opponent`, starting with the episode of this number, from 0."""

    def __init__(self, script: Opponent, seed: int, episode: int) -> None:
        self._script = ready(script)
        self._seed = seed
        self._episode = episode
        self._rng: random.Random | None = None

    def act(self, episode: Episode, seat: int) -> Playing[None]:
        yield from ()
        try:
            episode.play(self._script.act(episode, self._random()))
        except IllegalAction:  # Only a guess at an open action may be wrong. It uses up the turn.
            if not isinstance(self._script, RandomOpponent) or episode.view(seat).actions:
                raise

    def _random(self) -> random.Random:
        if self._script.deterministic:
            return _UNUSED_RNG
        if self._rng is None:
            self._rng = random.Random(seeds.derive(self._seed, self._episode))
        return self._rng

    def look_back(self, episode: Episode, seat: int) -> None:
        if isinstance(self._script, AdaptiveOpponent):
            self._script.remember(episode, seat)

    def remember(self, view: View) -> Playing[None]:
        yield from ()
        self._episode, self._rng = self._episode + 1, None


_UNUSED_RNG = random.Random(0)  # Seeding costs more than most scripted moves.


@dataclasses.dataclass
class ModelPlayer(Player):
    """Plays a policy through the sampler, from its own view and with its own memory."""

    policy: str
    seed: int
    prompter: Prompter
    replies: ReplyFormat
    first_memory: Memory = ()
    turns: list[Turn] = dataclasses.field(default_factory=list)
    _shift: float | None = None
    _earlier_turns: int = 0  # Those before this episode.
    _paid: float = 0.0
    _failed: bool = False

    def __post_init__(self) -> None:
        replies = self.replies
        self._recall = Recall(self.prompter, replies.codec, replies.rollout, self.first_memory)

    @property
    def memory(self) -> Memory:
        return tuple(self._recall.episodes)

    def share_draws(self, seed: int, shift: float) -> None:
        self.seed, self._shift = seed, shift

    def act(self, episode: Episode, seat: int) -> Playing[None]:
        """Takes one turn, which changes nothing if the response holds no legal action."""
        view = episode.view(seat)
        asking: Asking = "retry" if self._failed else "play"
        turn = yield from self._ask(asking, view, self.replies.ask_action(view.actions))
        action = self._read_action(turn, view.actions)
        if action is not None:
            action = spell_as_listed(action, view.actions)
            action = action if action in view.actions else as_message(action)
        self._failed = not self._try(episode, action, view)
        self.turns.append(self._judge(turn, self._failed, action))

    def pay(self, reward: float) -> None:
        """Credits the latest turn with all of the episode's `reward` that is not yet paid."""
        if reward != self._paid and self.turns and self.turns[-1].kind == "play":
            turn = self.turns[-1]
            if turn.episode == len(self._recall.episodes) + 1:
                self.turns[-1] = turn.changed(reward=turn.reward + reward - self._paid)
                self._paid = reward

    def remember(self, view: View) -> Playing[None]:
        """Adds a finished episode to memory, with a reflection if the memory mode has them."""
        note = (yield from self._reflect(view)) if self.replies.rollout.reflects else None
        self._recall.add(Recollection(view.events, note))
        self._earlier_turns, self._paid, self._failed = len(self.turns), 0.0, False

    def respond(self, request: Request, kind: TurnKind, view: View) -> Playing[Response]:
        """Has the sampler answer `request`."""
        return (yield request)

    def _reflect(self, view: View) -> Playing[str]:
        turn = yield from self._ask("reflect", view, self.replies.ask_note())
        note = self._read_note(turn)
        turn = self._judge(turn, invalid=note is None)
        if note and (penalty := self.replies.rollout.note_penalty):
            turn = turn.changed(penalty=turn.penalty + penalty)
        self.turns.append(turn)
        return (note or "")[: self.replies.rollout.note_characters]

    def _ask(self, asking: Asking, view: View, segments: Segments) -> Playing[Turn]:
        number, kind, anchor, seed = self._next_turn(asking, view)
        _, tokens, dropped = self._recall.prompt(asking, view)
        request = Request(tokens, self.policy, seed, segments, shift=self._shift or 0)
        response = yield from self.respond(request, kind, view)
        return Turn(number, kind, anchor, request, response, dropped=dropped)

    def _next_turn(self, asking: Asking, view: View) -> tuple[int, TurnKind, str, int]:
        """Its episode, kind and anchor, and the seed of its response."""
        reflecting = asking == "reflect"
        number = len(self._recall.episodes) + (2 if reflecting else 1)
        place: int | str = len(self.turns)
        if self._shift is not None:  # Members stay in step, however long their episodes were.
            place = "note" if reflecting else len(self.turns) - self._earlier_turns
        seed = seeds.derive(self.seed, number, place)
        if reflecting:
            return number, "reflect", "reflect", seed
        return number, "play", view.anchor, seed

    def _read_action(self, turn: Turn, actions: Sequence[str]) -> str | None:
        return self.replies.read_action(turn.response, actions)

    def _read_note(self, turn: Turn) -> str | None:
        return self.replies.read_note(turn.response)

    def _try(self, episode: Episode, action: str | None, view: View) -> bool:
        if action is None:
            episode.play_nothing()
            return False
        try:
            episode.play(action)
        except IllegalAction:
            if self.replies.rollout.constrained and action in view.actions:  # The game's fault.
                raise
            return False
        return not episode.last_action_was_invalid()

    def _judge(self, turn: Turn, invalid: bool, action: str | None = None) -> Turn:
        """`turn` with its action, its faults and their penalty."""
        rollout = self.replies.rollout
        penalty, cut_off = rollout.invalid_penalty * invalid, turn.response.cut_off
        if rollout.constrained:  # A bare note is meant to run to its limit.
            cut_off = cut_off and turn.kind == "play"
        else:
            excess = max(0.0, 2 * len(turn.response.tokens) / rollout.response_tokens - 1)
            penalty += rollout.length_penalty * excess
        return turn.changed(penalty=penalty, invalid=invalid, cut_off=cut_off, action=action)


class EndpointPlayer(ModelPlayer):
    """Sends the prompts that the agent would get to the model `policy` behind an endpoint.

    Nothing holds that model to the listed actions, so under any protocol a reply can be invalid.
    """

    def _ask(self, asking: Asking, view: View, segments: Segments) -> Playing[Turn]:
        number, kind, anchor, seed = self._next_turn(asking, view)
        prompt, _, dropped = self._recall.prompt(asking, view)
        message = without_turn_marks("".join(block + "\n" for block in prompt.blocks()))
        reply: ChatResponse = yield ChatRequest(self.policy, prompt.system, message, seed)
        request, response = Request((), self.policy, seed, ()), Response(cut_off=reply.cut_off)
        chat = (message, reply.text)
        return Turn(number, kind, anchor, request, response, dropped=dropped, chat=chat)

    def _read_action(self, turn: Turn, actions: Sequence[str]) -> str | None:
        text = self._read(turn, "action")
        bare = spell_as_listed((text or "").strip(".*`'\""), actions)
        return bare if bare in actions and text not in actions else text

    def _read_note(self, turn: Turn) -> str | None:
        return self._read(turn, "remark")

    def _read(self, turn: Turn, tag: str) -> str | None:
        _, text = turn.texts(self.replies.codec)
        tagged = read_tag(text, tag)
        if tagged is None and self.replies.rollout.constrained:
            return text.rpartition(END_THINKING)[2].strip()
        return tagged


@dataclasses.dataclass(kw_only=True)
class DemonstratingPlayer(ModelPlayer):
    """Gets a model's prompts, and answers them with random actions and the game's own notes."""

    game: Game
    sorts: tuple[str, ...]
    _episode: Episode | None = None

    def act(self, episode: Episode, seat: int) -> Playing[None]:
        self._episode = episode
        yield from super().act(episode, seat)

    def respond(self, request: Request, kind: TurnKind, view: View) -> Playing[Response]:
        yield from ()
        rng = random.Random(request.seed)
        if kind == "play":
            assert self._episode
            return given_response(self.replies.spell_action(self._episode.random_action(rng)))
        note = rng.choice(scripted_notes(self.game, view, self.sorts))
        return given_response(self.replies.spell_note(note))


def scripted_notes(game: Game, view: View, sorts: Sequence[str]) -> list[str]:
    """The game's notes of these `sorts` about a finished episode; with no sorts, all of them."""
    notes = game.notes(view)
    for sort in sorts:
        if sort not in notes:
            raise unknown("sort of note", sort, notes)
    return [notes[sort] for sort in sorts or notes]
