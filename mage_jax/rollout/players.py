"""The ways to fill a seat: a language model with its memory, a script, or a stand-in."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterable, Sequence
from typing import Any

from mage_jax import seeds
from mage_jax.errors import unknown
from mage_jax.games.chat.random_play import random_message
from mage_jax.games.episodes import Move, Player
from mage_jax.games.protocol import AdaptiveOpponent, Episode, Game, Opponent, View, ready
from mage_jax.games.registry import RandomOpponent
from mage_jax.games.tasks import fingerprint
from mage_jax.messages import Answer, Constraints, Conversation, narrate
from mage_jax.rollout.memory import EpisodeLog, History, Memory
from mage_jax.rollout.models import Model, Reply, as_message
from mage_jax.rollout.prompts import Asking, Prompter, Question
from mage_jax.rollout.records import Draws, Turn
from mage_jax.rollout.replies import NOTE, ChatForm, Form, Guided, Tagged, spell_as_listed
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import given_response
from mage_jax.tools import find_fault

_LONGEST_REASON = 500  # In characters.
_UNUSED_RNG = random.Random(0)  # Seeding costs more than most scripted moves.


@dataclasses.dataclass
class ModelPlayer(Player):
    """Plays a language model, from its own view and with its own memory.

    Attributes:
      codec: Decides what fits in a prompt.
      may_cut: See `prompts.fit`.
      actor: Another model that acts, so that `model` only writes the memory.
      episode: The number, from 1, of the one that is being played or is next.
    """

    model: Model
    memory: Memory
    prompter: Prompter
    codec: Codec
    draws: Draws
    may_cut: bool = False
    actor: Model | None = None
    episode: int = 1
    turns: list[Turn] = dataclasses.field(default_factory=list)
    _moves: int = 0  # In this episode.
    _notes: int = 0  # After it.
    _paid: float = 0.0
    _failed: bool = False
    _reason: str = ""  # Why the game refused its latest action, if it said.

    def begin(self, episode: Episode, seat: int) -> None:
        self._moves, self._paid, self._failed, self._reason = 0, 0.0, False, ""

    async def act(self, view: View) -> str | None:
        asking: Asking = "retry" if self._failed else "play"
        form = self.prompter.replies.action(view.actions)
        answer = await self._ask(Question(asking, view, self._reason), form, self._moves)
        if answer is None:
            return None
        action = spell_as_listed(answer, view.actions)
        return action if action in view.actions else as_message(action)

    async def answer(self, conversation: Conversation, constraints: Constraints) -> Answer:
        """Takes a turn of a chat. It is invalid with a bad call, or with none of the choices."""
        events, choices = narrate(conversation.messages), constraints.choices
        view = View(events, "", choices, f"{fingerprint(repr((events, choices))):016x}")
        form = self.prompter.replies.message(conversation.tools, constraints)
        question = Question("play", view, chat=conversation)
        answer: Answer = await self._ask(question, form, self._moves)
        message, turn, place = answer.message, self.turns[-1], len(conversation.messages)
        calls = tuple(  # Mistral's templates want an id of nine letters and digits.
            dataclasses.replace(call, id=call.id or f"c{place:05}{number:03}")
            for number, call in enumerate(message.tool_calls)
        )
        faults = (find_fault(call, conversation.tools) for call in calls)
        self._reason = answer.fault or "".join(faults)
        self._judge(bool(self._reason or (choices and message.text not in choices)), message.text)
        self._moves, self._reason = self._moves + 1, ""
        return answer._replace(
            message=dataclasses.replace(message, tool_calls=calls),
            cut_off=turn.cut_off,
            prompt_tokens=answer.prompt_tokens or len(turn.prompt),
            reply_tokens=answer.reply_tokens or len(turn.response.tokens),
        )

    def hear(self, move: Move) -> None:
        held_to_list = not self.prompter.replies.is_free and move.action in move.view.actions
        if move.refusal and held_to_list:  # The game's fault.
            raise move.refusal
        self._moves, self._failed = self._moves + 1, not move.legal
        self._reason = _reason_for(move)
        self._judge(self._failed, move.action)

    def pay(self, reward: float) -> None:
        """Credits the episode's latest turn with whatever of its `reward` is not yet paid."""
        if self._moves and reward != self._paid:
            turn = self.turns[-1]
            self.turns[-1] = dataclasses.replace(turn, reward=turn.reward + reward - self._paid)
            self._paid = reward

    async def remember(self, view: View) -> None:
        self.episode, self._notes = self.episode + 1, 0
        await self.memory.update(view, functools.partial(self._reflect, view))

    async def reply(
        self, conversation: Conversation, form: Form, seed: seeds.Seed, view: View
    ) -> Reply:
        """Asks the model, which knows of `view` only what `conversation` says."""
        model = self.actor if self.actor and form.tag != NOTE else self.model
        return await model.reply(conversation, form, seed)

    async def _reflect(self, view: View, request: str = "", /) -> str:
        place, self._notes = f"note {self._notes}" if self._notes else "note", self._notes + 1
        question = Question("reflect", view, self._reason, request)
        answer = await self._ask(question, self.prompter.replies.note(), place)
        rollout, is_appended = self.prompter.rollout, isinstance(self.memory, EpisodeLog)
        note = (answer or "")[: rollout.note_characters]
        if not is_appended and len(tokens := self.codec.encode(note)) > rollout.longest_note:
            note = self.codec.decode(tokens[: rollout.longest_note])
            self.turns[-1] = dataclasses.replace(self.turns[-1], cut_off=True)
        self._judge(invalid=answer is None, note=note)
        return note

    async def _ask(self, question: Question, form: Form, place: int | str) -> Any:
        """Takes a turn, which is yet to be judged, and returns what `form` reads in its reply."""
        view, reflecting = question.view, question.asking == "reflect"
        seed = self.draws.of_turn(self.episode, len(self.turns), place)
        conversation, dropped = self.prompter.ask(question, self.memory, self.codec, self.may_cut)
        reply = await self.reply(conversation, form, seed, view)
        is_appended = reflecting and isinstance(self.memory, EpisodeLog)
        is_code = is_appended or (reflecting and bool(self.prompter.rollout.note_words))
        meant_to_fill_its_limit = is_code and not self.prompter.replies.is_free
        turn = Turn(
            episode=self.episode,
            kind="reflect" if reflecting else "play",
            anchor="reflect" if reflecting else view.anchor,
            conversation=conversation,
            prompt=reply.prompt,
            response=reply.response,
            text=reply.text,
            cut_off=reply.response.cut_off and not meant_to_fill_its_limit,
            dropped=dropped,
            memory=self._recalled(view),
            by_agent=reflecting or not self.actor,
        )
        self.turns.append(turn)
        return reply.answer

    def _recalled(self, view: View) -> str | None:
        if isinstance(self.memory, History) or not self.memory.remembers:
            return None
        return "\n".join(itertools.chain.from_iterable(self.prompter.recall(self.memory, view)))

    def _judge(self, invalid: bool, action: str | None = None, note: str | None = None) -> None:
        """Gives the latest turn its action, and all that it is charged for."""
        rollout, turn = self.prompter.rollout, self.turns[-1]
        penalty = rollout.invalid_penalty * invalid
        is_rewrite = turn.kind == "reflect" and not isinstance(self.memory, EpisodeLog)
        penalty += self.prompter.replies.length_penalty(turn.response, is_rewrite)
        penalty += rollout.note_penalty * bool(note)
        self.turns[-1] = dataclasses.replace(
            turn,
            invalid=invalid,
            action=action,
            refusal="" if action is None else self._reason,
            note=note,
            penalty=penalty,
        )


@dataclasses.dataclass(kw_only=True)
class DemonstratingPlayer(ModelPlayer):
    """Gets a model's prompts, and replies with random actions and the game's own notes."""

    game: Game
    sorts: tuple[str, ...]

    def begin(self, episode: Episode, seat: int) -> None:
        super().begin(episode, seat)
        self._episode = episode

    async def reply(
        self, conversation: Conversation, form: Form, seed: seeds.Seed, view: View
    ) -> Reply:
        if isinstance(form, Guided):  # A whole reply needs no guidance.
            form = Tagged(form.tag, form.limit, form.options)
        rng = random.Random(int(seed))
        if isinstance(form, ChatForm):
            message = random_message(conversation, form.options, rng)
            prompt, tokens = self.codec.encode_example(conversation, message)
            return Reply(Answer(message), prompt, given_response(tokens))
        if form.tag == NOTE:
            answer = rng.choice(scripted_notes(self.game, view, self.sorts))
        else:
            answer = self._episode.random_action(rng)
        prompt, thinking = self.codec.encode_prompt(conversation)
        response = given_response(form.spell(answer, self.codec, thinking))
        return Reply(form.read(response, self.codec, thinking), prompt, response)


class ScriptedPlayer(Player):
    """Plays an `Opponent`, starting with the episode of this `number`, from 0."""

    def __init__(self, script: Opponent, seed: int, number: int) -> None:
        self._script, self._seed, self._number = ready(script), seed, number

    def begin(self, episode: Episode, seat: int) -> None:
        self._episode, self._seat, self._rng = episode, seat, _UNUSED_RNG
        if not self._script.deterministic:
            self._rng = random.Random(seeds.derive(self._seed, self._number))
        self._number += 1

    async def act(self, view: View) -> str:
        return self._script.act(self._episode, self._rng)

    def hear(self, move: Move) -> None:
        """Only a guess at an open action may be wrong. It uses up the turn."""
        is_guess = isinstance(self._script, RandomOpponent) and not move.view.actions
        if move.action is None:
            raise TypeError(f"{type(self._script).__name__}.act() returned None.")
        if move.refusal and not is_guess:
            raise move.refusal

    def look_back(self) -> None:
        if isinstance(self._script, AdaptiveOpponent):
            self._script.remember(self._episode, self._seat)


class ReplayingPlayer(Player):
    """Sends the actions that the agent once sent, whether or not the game took them."""

    def __init__(self, actions: Iterable[str | None]) -> None:
        self._actions = iter(actions)

    async def act(self, view: View) -> str | None:
        return next(self._actions)


def _reason_for(move: Move) -> str:
    """Many games raise `IllegalAction` with only the action, which is no reason."""
    reason = str(move.refusal or "").strip()
    return "" if reason == (move.action or "").strip() else as_message(reason[:_LONGEST_REASON])


def scripted_notes(game: Game, view: View, sorts: Sequence[str]) -> list[str]:
    """The game's notes of these `sorts` about a finished episode; with no sorts, all of them."""
    notes = game.notes(view)
    for sort in sorts:
        if sort not in notes:
            raise unknown("sort of note", sort, notes)
    return [notes[sort] for sort in sorts or notes]
