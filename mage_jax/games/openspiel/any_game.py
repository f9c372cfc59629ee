"""Any turn-based two-player OpenSpiel game, by name and in OpenSpiel's own notation."""

import collections
import dataclasses
import re

import pyspiel

from mage_jax.errors import UserError, unknown
from mage_jax.games.openspiel.base import SpielEpisode, SpielGame
from mage_jax.games.openspiel.opponents import TreeSearch
from mage_jax.games.protocol import IllegalAction, Opponent, View, plain

_Type = pyspiel.GameType
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class AnySpielGame(SpielGame):
    """Score is OpenSpiel's return. Reward is that, scaled so that the game's extreme is ±10.

    Args:
      name: OpenSpiel's name for the game, with any parameters: `hex(board_size=5)`.
      rules: Opens every prompt. By default the prompt only names the game.
      max_turns: A seat's turns in an episode. By default enough for the longest game.
    """

    def __init__(self, name: str, rules: str = "", max_turns: int | None = None) -> None:
        spiel = _load(name)
        extreme = max(abs(spiel.min_utility()), abs(spiel.max_utility()))
        super().__init__(spiel, reward_scale=10 / (extreme or 1))
        kind = spiel.get_type()
        if max_turns is not None and (type(max_turns) is not int or max_turns < 1):
            raise UserError(f"The option max_turns must be a whole number from 1: {max_turns!r}.")
        self.max_turns = max_turns or spiel.max_game_length()
        self.rules = str(rules) or f"The game is {kind.long_name}. Play one of the legal moves."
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

    def parse(self, state: pyspiel.State, text: str) -> int:
        for action, spelling in _spellings(state).items():
            if spelling == text:
                return action
        raise IllegalAction(text)

    def actions(self, state: pyspiel.State, seat: int) -> tuple[str, ...]:
        return tuple(_spellings(state).values()) if state.current_player() == seat else ()

    def view(self, state: pyspiel.State, seat: int) -> View:
        """Has only the closing events: the episode adds the moves."""
        show = state.observation_string if self._shows_position else state.information_state_string
        seen = _TERMINAL_COLOUR.sub("", show(seat)).strip("\n")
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
        return TreeSearch.parse(argument)


class _NarratedEpisode(SpielEpisode):
    """Notes each move as it is made, since OpenSpiel can only spell it in the state before."""

    game: AnySpielGame

    def __init__(self, game: AnySpielGame, state: pyspiel.State, seed: int) -> None:
        super().__init__(game, state, seed)
        self._events = (["You are player 0."], ["You are player 1."])

    def play(self, action: str) -> None:
        seat = self.to_move()
        super().play(action)
        assert seat is not None
        self._events[seat].append(f"You play {action}.")
        if self.game.perfect_information:
            self._events[1 - seat].append(f"They play {action}.")

    def view(self, seat: int) -> View:
        view = super().view(seat)
        return dataclasses.replace(view, events=(*self._events[seat], *view.events))


def _spellings(state: pyspiel.State) -> dict[int, str]:
    """Each legal action's text. A response's case is ignored, so Bxc3 and bxc3 get a number."""
    spellings = {}
    uses: collections.Counter[str] = collections.Counter()
    for action in state.legal_actions():
        text = " ".join(state.action_to_string(action).split())
        uses[key := plain(text)] += 1
        spellings[action] = text if uses[key] == 1 else f"{text} ({uses[key]})".lstrip()
    return spellings


def _load(name: str) -> pyspiel.Game:
    """The game called `name`, if it is one that can be played here."""
    name = str(name)
    registered = {kind.short_name: kind for kind in pyspiel.registered_games()}
    short_name = name.partition("(")[0]
    if short_name not in registered:
        playable = [key for key, kind in registered.items() if _takes_turns(kind)]
        raise unknown("OpenSpiel game", short_name, playable)
    listed = registered[short_name]
    try:
        parameters = pyspiel.game_parameters_from_string(name)
        del parameters["name"]
        for parameter in parameters.keys() - listed.parameter_specification.keys():
            if not listed.parameter_specification:
                raise UserError(f"The OpenSpiel game '{short_name}' has no parameters.")
            raise unknown(f"{short_name} parameter", parameter, listed.parameter_specification)
        if "players" in listed.parameter_specification and _seats_two(listed):
            parameters.setdefault("players", 2)
        spiel = pyspiel.load_game(short_name, parameters)
    except (RuntimeError, ValueError, IndexError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"OpenSpiel cannot load '{name}': {reason}") from error
    _check_playable(name, spiel)
    return spiel


def _check_playable(name: str, spiel: pyspiel.Game) -> None:
    kind = spiel.get_type()
    if spiel.num_players() != 2:
        raise UserError(f"'{name}' is a {spiel.num_players()}-player game. Choose one for two.")
    if kind.dynamics != _Type.Dynamics.SEQUENTIAL:
        inner = name if "(" in name else f"{name}()"
        raise UserError(
            f"In '{name}' the players move at the same time. To have them move in turn, unseen, "
            f"use 'turn_based_simultaneous_game(game={inner})'."
        )
    if not (kind.provides_observation_string or kind.provides_information_state_string):
        raise UserError(f"OpenSpiel has no text for what a player sees in '{name}'.")
    draws_inside = kind.chance_mode == _Type.ChanceMode.SAMPLED_STOCHASTIC
    if draws_inside and "rng_seed" not in spiel.get_parameters():
        raise UserError(f"'{name}' makes chance draws that no seed controls. Choose another game.")


def _seats_two(kind: pyspiel.GameType) -> bool:
    return kind.min_num_players <= 2 <= kind.max_num_players


def _takes_turns(kind: pyspiel.GameType) -> bool:
    """Whether a registered game is for two players who move in turn."""
    return _seats_two(kind) and kind.dynamics == _Type.Dynamics.SEQUENTIAL
