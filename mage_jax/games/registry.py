"""Turns the names in a config into games and opponents."""

import dataclasses
import inspect
import os
import random
import re
from collections.abc import Mapping
from typing import Any

from mage_jax import paths
from mage_jax.config.settings import Settings
from mage_jax.errors import UserError, unknown
from mage_jax.games.chat.task import ChatTask
from mage_jax.games.chat.task_set import TaskSet
from mage_jax.games.protocol import Episode, Game, Opponent
from mage_jax.user_code import forget_edited, import_object, printing_to_stderr

BUILT_IN = {
    "kuhn": "mage_jax.games.kuhn:Kuhn",
    "tictactoe": "mage_jax.games.tictactoe:TicTacToe",
    "kuhn3": "mage_jax.games.kuhn3:ThreeSeatKuhn",
    "signals": "mage_jax.games.signals:Signals",
    "prisoners_dilemma": "mage_jax.games.dilemma:PrisonersDilemma",
    "roshambo": "mage_jax.games.roshambo:Roshambo",
    "bandit": "mage_jax.games.bandit:Bandit",
    "cafe": "mage_jax.games.cafe:Cafe",
    "leduc": "mage_jax.games.leduc:Leduc",
    "connect_four": "mage_jax.games.openspiel.boards:ConnectFour",
    "open_spiel": "mage_jax.games.openspiel.any_game:AnySpielGame",
    "sokoban": "mage_jax.games.sokoban.game:Sokoban",
    "minesweeper": "mage_jax.games.minesweeper:MineSweeper",
    "alfworld": "mage_jax.games.alfworld:AlfWorld",
    "webshop": "mage_jax.games.webshop.game:WebShop",
    "textarena": "mage_jax.games.adapters.textarena:TextArenaGame",
    "gymnasium": "mage_jax.games.adapters.gymnasium:GymnasiumGame",
    "openenv": "mage_jax.games.adapters.openenv:OpenEnvTask",
}
ADAPTERS = ("textarena", "gymnasium")  # These run code that is not ours.
_PATH_OPTIONS = ("data", "levels", "evaluation_levels")  # In built-in games, these name files.


@dataclasses.dataclass(frozen=True)
class LoadedGame:
    """One game of a run, and the settings that a run of that game alone would have."""

    game: Game
    settings: Settings


class RandomOpponent(Opponent):
    """Picks a listed action uniformly, or else the episode's own idea of a random one."""

    def act(self, episode: Episode, rng: random.Random) -> str:
        return episode.random_action(rng)


def load_game(name: str, options: Mapping[str, Any]) -> Game:
    """The built-in game `name`, or the class at `module:Class` or `file.py:Class`."""
    if name not in BUILT_IN and ":" not in name:
        raise unknown("game", name, BUILT_IN)
    forget_edited()
    game_class = _import_class(BUILT_IN.get(name, name), Game, ChatTask)
    with printing_to_stderr():
        if issubclass(game_class, Game):
            return _construct(game_class, name, options)
        if "data" in inspect.signature(game_class).parameters:
            task = _construct(game_class, name, options)
        else:
            task = _construct(game_class, name, {k: v for k, v in options.items() if k != "data"})
        return TaskSet(task, options.get("data"))


def _construct(game_class: Any, name: str, options: Mapping[str, Any]) -> Any:
    declared = inspect.signature(game_class).parameters.values()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in declared)
    parameters = {p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for option in options:
        if option not in parameters and not takes_any:
            if not parameters:
                raise UserError(f"The game '{name}' has no options, but got '{option}'.")
            raise unknown(f"{name} option", option, parameters)
    for option, parameter in parameters.items():
        if parameter.default is parameter.empty and option not in options:
            raise UserError(f"The game '{name}' needs --config.game.options.{option}=…")
    return game_class(**options)


def load_opponent(game: Game, name: str) -> Opponent:
    """`random`, one of the game's own, or the class at `module:Class` or `file.py:Class`."""
    if name == "random":
        return RandomOpponent()
    if names_class(name):
        return _import_class(name, Opponent)()
    return game.opponent(name)


def names_class(opponent: str) -> bool:
    """Whether the name of a scripted `opponent` is an import path."""
    _, colon, attribute = opponent.rpartition(":")
    return bool(colon) and attribute.isidentifier() and attribute[0].isupper()


def imported_by(name: str, options: Mapping[str, Any]) -> str:
    """The import path that loading a game follows, if it has a colon, as Gymnasium's ids can."""
    return str(options.get("name", "")) if name == "gymnasium" else name


def named_files(name: str, options: Mapping[str, Any]) -> dict[str, str]:
    """The absolute path of each option of a game that names a file or a folder.

    In a game of the user's own, that is any option that looks like a path and leads somewhere.
    """

    def is_path(option: str, text: str) -> bool:
        if name in BUILT_IN:
            return option in _PATH_OPTIONS
        looks_so = option in _PATH_OPTIONS or re.search(r"\w[./]\w|\w/$", text)
        return bool(looks_so) and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111

    return {
        option: str(
            paths.local(value).resolve() if name in BUILT_IN else paths.local(value).absolute()
        )
        for option, value in options.items()
        if value and isinstance(value, str) and is_path(option, value)
    }


def _import_class(path: str, *bases: type) -> Any:
    source, _, attribute = path.rpartition(":")
    found = import_object(path)
    if not (inspect.isclass(found) and issubclass(found, bases)):
        kinds = " or ".join(f"mage_jax.{base.__name__}" for base in bases)
        raise UserError(f"'{source}' has no class '{attribute}' that is a {kinds}.")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(vars(found)["__abstractmethods__"]))
        raise UserError(f"'{path}' must define: {missing}.")
    return found
