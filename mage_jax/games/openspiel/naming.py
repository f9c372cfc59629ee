"""Loads an OpenSpiel game from its name, or says clearly why it cannot be played."""

import functools
import os
import random
import resource
import subprocess
import sys

import pyspiel

from mage_jax.errors import UserError, unknown

_Type = pyspiel.GameType
_TRIAL_SECONDS, _TRIAL_MOVES = 120, 20
_MOST_ACTIONS = 100_000  # In one turn. A prompt lists them all.
_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError, OverflowError)


def load_spiel(name: str) -> pyspiel.Game:
    """The game called `name`, with any parameters, if it is one that can be played here."""
    listed, parameters = _parse(name)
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


def _parse(name: str) -> tuple[pyspiel.GameType, dict[str, object]]:
    registered = {kind.short_name: kind for kind in pyspiel.registered_games()}
    short_name = name.partition("(")[0]
    if short_name not in registered:
        raise unknown("OpenSpiel game", short_name, registered)
    listed = registered[short_name]
    try:
        parameters = pyspiel.game_parameters_from_string(name)
    except _ERRORS as error:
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
    program = f"import sys, {__name__} as naming; naming.try_out(sys.argv[1])"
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
    """The body of that process. If it can tell what is wrong, it prints that and exits with 1."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        listed, parameters = _parse(name)
        spiel = pyspiel.load_game(listed.short_name, parameters)
        if spiel.get_type().dynamics == _Type.Dynamics.SIMULTANEOUS:
            spiel = pyspiel.convert_to_turn_based(spiel)
        if spiel.get_type().dynamics == _Type.Dynamics.SEQUENTIAL:
            _play_opening(spiel)
    except UnicodeDecodeError:
        print("the board is too large for OpenSpiel to spell its moves.")
    except _ERRORS as error:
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
