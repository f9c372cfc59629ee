"""Any OpenSpiel game, in OpenSpiel's own notation, and how to load one safely by its name."""

import collections
import dataclasses
import functools
import os
import random
import re
import resource
import subprocess
import sys

import pyspiel

from mage_jax.errors import UserError, unknown
from mage_jax.games.openspiel.base import SpielEpisode, SpielGame
from mage_jax.games.openspiel.opponents import TreeSearch
from mage_jax.games.protocol import Opponent, View, plain
from mage_jax.games.tasks import read_count

_Type = pyspiel.GameType
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_COUNT_OF_TRIES = re.compile(r"\n\d+$", re.MULTILINE)
_TRIAL_SECONDS, _TRIAL_MOVES = 120, 20
_MOST_ACTIONS = 100_000  # In one turn. A prompt lists them all.
_LOAD_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError, OverflowError)


class AnySpielGame(SpielGame):
    """Score is OpenSpiel's return. Reward is that, scaled so that the game's extreme is ±10.

    Args:
      name: OpenSpiel's name for the game, with any parameters: `hex(board_size=5)`.
      rules: Opens every prompt. By default the prompt only names the game.
      max_turns: A seat's turns in an episode. By default enough for the longest game.
    """

    def __init__(self, name: str, rules: str = "", max_turns: int | None = None) -> None:
        spiel = load_spiel(str(name))
        native = spiel.get_type()
        self.simultaneous = native.dynamics == _Type.Dynamics.SIMULTANEOUS
        self.moves_are_public = native.information == _Type.Information.PERFECT_INFORMATION or (
            self.simultaneous and native.information == _Type.Information.ONE_SHOT
        )
        if self.simultaneous:  # The seats are asked in turn, and none sees the others' answers.
            spiel = pyspiel.convert_to_turn_based(spiel)
        # OpenSpiel's text for dark hex counts the other seat's tries, even when told not to.
        hidden = spiel.get_parameters().get("obstype") == "reveal-nothing"
        self._counts_tries = hidden and native.short_name == "dark_hex"
        extreme = max(abs(spiel.min_utility()), abs(spiel.max_utility()))
        super().__init__(spiel, reward_scale=10 / (extreme or 1))
        kind = spiel.get_type()
        if max_turns is not None:
            read_count("max_turns", max_turns)
        self.max_turns = max_turns or spiel.max_game_length()
        self.rules = str(rules) or f"The game is {native.long_name}. Play one of the legal moves."
        self.perfect_information = kind.information == _Type.Information.PERFECT_INFORMATION
        self._draws_inside = kind.chance_mode == _Type.ChanceMode.SAMPLED_STOCHASTIC
        # With perfect information the position says it all. Without, the past matters too.
        self._shows_position = kind.provides_observation_string and (
            self.perfect_information or not kind.provides_information_state_string
        )

    def start(self, seed: int, held_out: bool) -> SpielEpisode:
        spiel = self.spiel
        if self._draws_inside:  # The random stream lives in the game object, so each needs its own.
            parameters = spiel.get_parameters() | {"rng_seed": seed % (2**31 - 1)}
            spiel = pyspiel.load_game(spiel.get_type().short_name, parameters)
        return _NarratedEpisode(self, spiel.new_initial_state(), seed)

    def spell(self, state: pyspiel.State, action: int) -> str:
        return _spellings(state)[action]

    def actions(self, state: pyspiel.State, seat: int) -> tuple[str, ...]:
        return tuple(_spellings(state).values()) if state.current_player() == seat else ()

    def view(self, state: pyspiel.State, seat: int) -> View:
        """Has only the closing events: the episode adds the moves."""
        show = state.observation_string if self._shows_position else state.information_state_string
        seen = _TERMINAL_COLOUR.sub("", show(seat)).strip("\n")
        if self._counts_tries:
            seen = _COUNT_OF_TRIES.sub("", seen)
        if not state.is_terminal():
            actions = self.actions(state, seat)
            situation = f"{seen}\nLegal moves: {' | '.join(actions)}" if actions else seen
            return View((), situation, actions, f"{seat}\n{seen}")
        result = f"You score {state.player_return(seat) + 0:g}."  # Adding 0 turns −0 into 0.
        # Hidden moves are not among the events, so history keeps what the seat learned of them.
        events = (result,) if self.perfect_information or not seen else (seen, result)
        return View(events, "", (), f"{seat}\n{seen}")

    def opponent(self, name: str) -> Opponent:
        family, _, argument = name.partition(":")
        if family != "mcts":
            known = ["mcts:N", "random"] if self.perfect_information else ["random"]
            raise unknown("opponent", name, known)
        if not self.perfect_information:
            raise UserError(
                f"'{name}' would see what {self.spiel.get_type().long_name} hides from a player. "
                "Use 'random' or an opponent of your own."
            )
        return TreeSearch(argument)


class _NarratedEpisode(SpielEpisode):
    """Notes each move as it is made, since OpenSpiel can only spell it in the state before."""

    game: AnySpielGame

    def __init__(self, game: AnySpielGame, state: pyspiel.State, seed: int) -> None:
        super().__init__(game, state, seed)
        self._events = [[f"You are player {seat}."] for seat in range(game.seats)]
        self._untold: list[tuple[int, str]] = []

    def play(self, action: str) -> None:
        seat = self.to_move()
        super().play(action)
        assert seat is not None
        self._events[seat].append(f"You play {action}.")
        if self.game.moves_are_public:
            self._untold.append((seat, action))
        following = self.to_move()  # Within a round of simultaneous moves, the seats go upwards.
        if not self.game.simultaneous or following is None or following <= seat:
            self._tell()

    def view(self, seat: int) -> View:
        view = super().view(seat)
        return dataclasses.replace(view, events=(*self._events[seat], *view.events))

    def _tell(self) -> None:
        for mover, action in self._untold:
            who = "They play" if self.game.seats == 2 else f"Player {mover} plays"
            for seat, events in enumerate(self._events):
                if seat != mover:
                    events.append(f"{who} {action}.")
        self._untold = []


def _spellings(state: pyspiel.State) -> dict[int, str]:
    """Each legal action's text. A response's case is ignored, so Bxc3 and bxc3 get a number."""
    spellings = {}
    uses: collections.Counter[str] = collections.Counter()
    for action in state.legal_actions():
        text = " ".join(state.action_to_string(action).split())
        uses[key := plain(text)] += 1
        spellings[action] = text if uses[key] == 1 else f"{text} ({uses[key]})".lstrip()
    return spellings


def load_spiel(name: str) -> pyspiel.Game:
    """The game called `name`, with any parameters, if it is one that can be played here."""
    listed, parameters = _parse_name(name)
    if "(" in name or not listed.default_loadable:
        _try_apart(name)
    spiel = pyspiel.load_game(listed.short_name, parameters)
    kind = spiel.get_type()
    if kind.dynamics == _Type.Dynamics.MEAN_FIELD:
        raise UserError(f"'{name}' is a mean-field game, which has a crowd in place of seats.")
    if not (kind.provides_observation_string or kind.provides_information_state_string):
        raise UserError(f"OpenSpiel has no text for what a player sees in '{name}'.")
    draws_inside = kind.chance_mode == _Type.ChanceMode.SAMPLED_STOCHASTIC
    seeded = kind.dynamics == _Type.Dynamics.SEQUENTIAL and "rng_seed" in spiel.get_parameters()
    if draws_inside and not seeded:
        raise UserError(f"'{name}' makes chance draws that no seed controls. Choose another game.")
    return spiel


def _parse_name(name: str) -> tuple[pyspiel.GameType, dict[str, object]]:
    registered = {kind.short_name: kind for kind in pyspiel.registered_games()}
    short_name = name.partition("(")[0]
    if short_name not in registered:
        raise unknown("OpenSpiel game", short_name, registered)
    listed = registered[short_name]
    try:
        parameters = pyspiel.game_parameters_from_string(name)
    except _LOAD_ERRORS as error:
        raise UserError(f"OpenSpiel cannot load '{name}': {_first_line(error)}") from error
    del parameters["name"]
    known = listed.parameter_specification
    for parameter in parameters.keys() - known.keys():
        if not known:
            raise UserError(f"The OpenSpiel game '{short_name}' has no parameters.")
        raise unknown(f"{short_name} parameter", parameter, known)
    if "filename" in known and not listed.default_loadable and not parameters.get("filename"):
        raise UserError(f"'{short_name}' reads its game from a file: {short_name}(filename=PATH).")
    if "players" in known and listed.min_num_players <= 2 <= listed.max_num_players:
        parameters.setdefault("players", 2)
    return listed, parameters


@functools.cache
def _try_apart(name: str) -> None:
    """Plays a few moves in another process, since a bad parameter can crash OpenSpiel outright."""
    program = f"import sys, {__name__} as module; module.try_out(sys.argv[1])"
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", program, name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"'{name}' is too large: its first moves take minutes.") from None
    if trial.returncode:
        reason = trial.stdout.strip() or "it crashes with these parameters."
        raise UserError(f"OpenSpiel cannot load '{name}': {reason}")


def try_out(name: str) -> None:
    """The process of `_try_apart`. If it can tell what is wrong, it prints that and exits 1."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        listed, parameters = _parse_name(name)
        spiel = pyspiel.load_game(listed.short_name, parameters)
        if spiel.get_type().dynamics == _Type.Dynamics.SIMULTANEOUS:
            spiel = pyspiel.convert_to_turn_based(spiel)
        if spiel.get_type().dynamics == _Type.Dynamics.SEQUENTIAL:
            _play_opening(spiel)
    except UnicodeDecodeError:
        print("the board is too large for OpenSpiel to spell its moves.")
    except _LOAD_ERRORS as error:
        print(_first_line(error))
    else:
        return
    sys.exit(1)


def _play_opening(spiel: pyspiel.Game) -> None:
    state, rng, kind = spiel.new_initial_state(), random.Random(0), spiel.get_type()
    if state.is_terminal() or spiel.max_game_length() < 1:
        raise ValueError("with these parameters, nobody has a move.")
    for _ in range(_TRIAL_MOVES):
        if state.is_terminal():
            return
        actions = state.legal_actions()
        if state.is_player_node():
            if not 0 < len(actions) <= _MOST_ACTIONS:
                raise ValueError(f"a turn has {len(actions):,} moves, not 1 to {_MOST_ACTIONS:,}.")
            list(map(state.action_to_string, actions))
            if kind.provides_observation_string:
                state.observation_string(state.current_player())
        state.apply_action(rng.choice(actions))


def _first_line(error: Exception) -> str:
    if "CHECK_TRUE(fd_)" in str(error):
        return "its file cannot be read."
    return next(iter(str(error).strip().splitlines()), repr(error))
