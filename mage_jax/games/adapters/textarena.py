"""Any TextArena game, by its id."""

import copy
import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mage_jax.errors import UserError, origin, unknown
from mage_jax.games import tasks
from mage_jax.games.adapters import libraries
from mage_jax.games.adapters.libraries import SEEDS, GlobalRandom, check_offline, import_library
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, View

_LIKELIEST_SEATS = (2, 1, *range(3, 16))
_MOST_GUESSES = 32
_SHOWING_ONE_BOARD = (
    "GameBoardObservationWrapper",
    "GameMessagesAndCurrentBoardObservationWrapper",
)

# What `_guesses` looks for in the game's text.
_BRACKETED = re.compile(r"\[[^\[\]\n]{1,60}\]")
_OFFER = re.compile(r"(?:available|valid|legal|possible) (?:move|action)s?\b", re.IGNORECASE)
_NUMBER = re.compile(r"\d+|<\w+>|\b(?:[XNrc]|row|col|column|number|amount)\b")  # Or its place.


class TextArenaGame(Game):
    """Reward and score are TextArena's reward, and its own rule for invalid moves applies.

    Args:
      name: TextArena's id, such as `TicTacToe-v0`.
      seats: How many play. By default 2 if the game allows it, or else the fewest that it does.
      actions: A fixed list to choose from in every turn. By default the actions are open.
      arguments: Keyword arguments of the game's class.
      max_turns: A seat's turns in an episode, in case the game does not end by itself.
      allow_network: Whether to load a game that downloads something or calls a hosted judge.
    """

    forfeit = Outcome(-1.0, -1.0)

    def __init__(
        self,
        name: str,
        seats: int | None = None,
        actions: Sequence[str] = (),
        arguments: Mapping[str, Any] | None = None,
        max_turns: int = 1000,
        allow_network: bool = False,
    ) -> None:
        self.library = import_library("textarena", "textarena")
        self.name, registry = str(name), self.library.envs.registration.ENV_REGISTRY
        if self.name not in registry:
            raise unknown("TextArena game", self.name, registry)
        check_offline(self.name, registry[self.name].entry_point, allow_network)
        self.may_try_moves = not allow_network  # Each try might be a paid call to a judge.
        self.actions = libraries.read_actions(actions)
        self.max_turns = tasks.read_count("max_turns", max_turns)
        self._arguments = libraries.read_arguments(arguments)
        # TextArena's version for training says whether a board makes the earlier ones needless.
        wrappers = registry.get(f"{self.name}-train", registry[self.name]).default_wrappers or ()
        self.replaces_boards = any(each.__name__ in _SHOWING_ONE_BOARD for each in wrappers)
        self.seats = self._first_that_starts(
            _LIKELIEST_SEATS if seats is None else [tasks.read_count("seats", seats)]
        )
        self.passage = ""
        samples = [self.start(seed, False) for seed in range(libraries.SAMPLED_OPENINGS)]
        firsts = (each.view(seat).events[:1] for each in samples for seat in range(self.seats))
        self.passage = libraries.shared_passage(["".join(first) for first in firsts])
        self.rules = self.passage or f"The game is {self.name}. Its first message explains it."

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Episode(self, *self._reset(self.seats, seed))

    def _reset(self, seats: int, seed: int) -> tuple[Any, GlobalRandom]:
        chance = GlobalRandom(seed % SEEDS)
        with chance.lent():
            env = self.library.make(self.name, **copy.deepcopy(self._arguments))
            env.reset(num_players=seats, seed=seed % SEEDS)
        return env, chance

    def _first_that_starts(self, counts: Sequence[int]) -> int:
        failures = []
        for count in counts:
            try:
                self._reset(count, 0)
            except SyntaxError as error:
                raise UserError(
                    f"This Python cannot read TextArena's '{self.name}': {error}. Some of its games"
                    " need Python 3.12."
                ) from error
            except (ImportError, OSError) as error:
                raise UserError(f"TextArena cannot load '{self.name}': {error}") from error
            except Exception as error:
                failures.append(error)
            else:
                return count
        raise UserError(
            f"TextArena cannot start '{self.name}' with seats={counts[0]}. {origin(failures[0])}"
        ) from failures[0]


class _Episode(Episode):
    """Keeps every seat's messages, since TextArena forgets each one that has been read."""

    def __init__(self, game: TextArenaGame, env: Any, chance: GlobalRandom) -> None:
        self._game, self._env, self._chance = game, env, chance
        self._bare = env
        while isinstance(self._bare, game.library.Wrapper):
            self._bare = self._bare.env
        self._events: list[tuple[str, ...]] = [()] * game.seats
        self._boards = [""] * game.seats
        self._views: dict[int, View] = {}
        self._rewards: Mapping[int, Any] = {}
        self._mover: int | None = None
        self._invalid = False
        with chance.lent():
            self._catch_up(done=False)

    def to_move(self) -> int | None:
        return self._mover

    def view(self, seat: int) -> View:
        if seat not in self._views:
            events, board = self._events[seat], self._boards[seat]
            actions = self._game.actions if seat == self._mover else ()
            self._views[seat] = View(events, board, actions, libraries.anchor_of(events, board))
        return self._views[seat]

    def play(self, action: str) -> None:
        if self._mover is None:
            raise IllegalAction(action)
        with self._chance.lent():
            done, self._invalid = _step(self._env, action)
            self._catch_up(done)

    def play_nothing(self) -> None:
        self.play("")

    def last_action_was_invalid(self) -> bool:
        return self._invalid

    def outcome(self, seat: int) -> Outcome:
        reward = self._rewards.get(seat, 0)
        if isinstance(reward, str):  # A few games swap an invalid move's reward with its reason.
            return self._game.forfeit
        reward = float(reward)
        # A single player is paid the share of the task that is done.
        return Outcome(reward, reward, reward >= 1 if self._game.seats == 1 else reward > 0)

    def random_action(self, rng: random.Random) -> str:
        """The first of a few guesses that a copy of the game accepts, or else the last."""
        assert self._mover is not None
        view = self.view(self._mover)
        if view.actions:
            candidates = rng.sample(view.actions, len(view.actions))
        else:
            candidates = [*itertools.islice(_guesses(self._game.rules, view, rng), _MOST_GUESSES)]
        if not self._game.may_try_moves:
            return candidates[0]
        with copy.copy(self._chance).lent():
            return next(filter(self._is_legal, dict.fromkeys(candidates)), candidates[-1])

    def _is_legal(self, action: str) -> bool:
        without_logs: dict[int, Any] = {id(self._bare.state.logs): []}
        trial = copy.deepcopy(self._env, without_logs)
        try:
            return not _step(trial, action)[1]
        except Exception:  # A guess that crashes the copy is as good as illegal.
            return False

    def _catch_up(self, done: bool) -> None:
        state = self._bare.state
        mover, own = self._bare.get_observation()
        for seat in range(self._game.seats):
            messages, state.observations[seat] = state.observations[seat], []
            self._receive(seat, own if seat == mover else messages)
        self._mover, self._views = None if done else mover, {}
        if done:
            rewards, details = self._env.close()
            self._rewards = rewards or {}
            for seat in range(self._game.seats):
                # The reason is left out with several seats, as it may tell of hidden state.
                reason = details[seat].get("reason") if self._game.seats == 1 else None
                result = f"{reason or 'The game is over.'} You score {self.outcome(seat).score:g}."
                self._events[seat] += (result,)

    def _receive(self, seat: int, messages: Sequence[tuple[int, str, Any]]) -> None:
        library, boards = self._game.library, []
        for sender, message, kind in messages:
            text = str(message).strip("\n")
            if kind == library.ObservationType.GAME_BOARD and self._game.replaces_boards:
                boards.append(text)
                continue
            if sender != library.GAME_ID:  # Set in, so that no line can pass for the game's own.
                who = self._bare.state.role_mapping.get(sender, f"Player {sender}")
                text = f"[{who}] " + "\n  | ".join(text.splitlines())
            elif not self._events[seat]:
                text = libraries.without_passage(text, self._game.passage) or "The game begins."
            if text.strip():
                self._events[seat] += (text,)
        self._boards[seat] = boards[-1] if boards else self._boards[seat]


def _step(env: Any, action: str) -> tuple[bool, bool]:
    """Whether `action` ended the game, and whether the game found it invalid.

    A first invalid move is counted, and one too many marks the player and uses up no turn.
    """
    state = env.state
    details, turn = state.game_info[state.current_player_id], state.turn
    marked = details["invalid_move"]
    done, _ = env.step(action)
    punished = details["invalid_move"] and (not marked or state.turn == turn)
    return bool(done), bool(punished or getattr(state, "error_count", 0))


def _guesses(rules: str, view: View, rng: random.Random) -> Iterator[str]:
    """Endless guesses: the moves on offer if there is such a list, and then the examples of the
    rules and recent messages, often with other numbers."""
    latest = view.situation or "".join(view.events[-1:])
    if offer := _OFFER.search(latest):
        offered = _BRACKETED.findall(latest, offer.end())
        yield from rng.sample(offered, min(len(offered), 3))
    text = "\n".join([rules, *view.events[:1], *view.events[-3:], view.situation])
    examples = list(dict.fromkeys(_BRACKETED.findall(text))) or ["[1]"]

    def another(number: re.Match[str]) -> str:
        return str(rng.randint(0, max(4, 2 * int(number[0])) if number[0].isdecimal() else 5))

    while True:
        example = rng.choice(examples)
        yield _NUMBER.sub(another, example) if rng.random() < 0.75 else example
