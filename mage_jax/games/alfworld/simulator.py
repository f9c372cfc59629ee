"""Runs games in TextWorld, and makes it bearable that many run at once."""

import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from mage_jax.errors import UserError
from mage_jax.games import tasks
from mage_jax.games.alfworld import data

# A game has two translations. These cover 128 evaluation tasks in progress at once.
_TRANSLATIONS_KEPT = 256

# Facts that are no part of the room: the planner's own, and a record of what was looked at.
_BOOKKEEPING = ("not_", "new-axiom", "checked")


@dataclasses.dataclass(frozen=True, slots=True)
class Reply:
    """What the game answers.

    Attributes:
      commands: The admissible commands.
      room: A fingerprint of where everything is, and in what condition.
    """

    text: str
    commands: tuple[str, ...]
    won: bool
    room: int


class Simulator:
    """One TextWorld environment. Each maps a 34 MB library of its own, and never unmaps it."""

    def __init__(self) -> None:
        self.file: Path | None = None
        self._environment = new_environment(facts=True)

    def start(self, file: Path) -> Reply:
        if file != self.file:
            game, self.file = data.read_game(file), None
            try:
                self._environment.load(game)
            except (Exception, SystemExit) as error:  # The PDDL parser exits on some mistakes.
                reason = str(error).partition("\n")[0] or type(error).__name__
                raise UserError(f"TextWorld cannot load {file}: {reason}") from error
            self.file = file
        return _reply(self._environment.reset())

    def step(self, command: str) -> Reply:
        return _reply(self._environment.step(command)[0])


class Pool:
    """Lends simulators. It grows to the most episodes that were ever in progress at once."""

    def __init__(self) -> None:
        self._idle: list[Simulator] = []

    def take(self, file: Path) -> Simulator:
        """A simulator that has `file` loaded if one is idle, else the one idle the longest."""
        if not self._idle:
            return Simulator()
        files = [simulator.file for simulator in self._idle]
        return self._idle.pop(files.index(file) if file in files else 0)

    def give_back(self, simulator: Simulator) -> None:
        self._idle.append(simulator)


def new_environment(**wanted: bool) -> Any:
    """A TextWorld environment with ALFWorld's object names, which reports the `wanted` infos."""
    textworld, environment_class, demangler_class = _import_packages()
    infos = textworld.EnvInfos(won=True, admissible_commands=True, **wanted)
    return demangler_class(environment_class(infos))


def _reply(state: Any) -> Reply:
    facts = sorted(str(fact) for fact in state.facts if not fact.name.startswith(_BOOKKEEPING))
    return Reply(
        text=state.feedback.strip(),
        commands=tuple(command for command in state.admissible_commands if command != "help"),
        won=bool(state.won),
        room=tasks.fingerprint("\n".join(facts)),
    )


@functools.cache
def _import_packages() -> tuple[Any, Any, Any]:
    """Late, because the packages are optional and take seconds to import."""
    # Importing alfworld creates the folder that this variable names, so name one that exists.
    with mock.patch.dict(os.environ, ALFWORLD_DATA=str(Path.cwd())):
        import fast_downward
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
        from textworld.envs.pddl import PddlEnv

    translate = fast_downward.pddl2sas

    # TextWorld translates the game for its planner at every load and every reset, which takes
    # most of their time. The result depends on the arguments alone, and is only ever read.
    @functools.lru_cache(maxsize=_TRANSLATIONS_KEPT)
    def translate_once(*arguments: Any, **options: Any) -> Any:
        command_line = sys.argv
        try:
            return translate(*arguments, **options)
        finally:
            sys.argv = command_line  # The translator overwrites it.

    fast_downward.pddl2sas = translate_once
    return textworld, PddlEnv, AlfredDemangler
