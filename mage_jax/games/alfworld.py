"""ALFWorld in text form: the game, its data files, and the TextWorld simulators that play them."""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mage_jax import paths
from mage_jax.errors import UserError, unknown
from mage_jax.games import tasks
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, View

# Our name for each task type, and how its folders' names begin.
TASK_TYPES = {
    "pick": "pick_and_place_simple",
    "look": "look_at_obj_in_light",
    "clean": "pick_clean_then_place_in_recep",
    "heat": "pick_heat_then_place_in_recep",
    "cool": "pick_cool_then_place_in_recep",
    "pick_two": "pick_two_obj_and_place",
}

_SUCCESS = Outcome(reward=10.0, score=1.0, success=True)
_BANNER = re.compile(r"\A-=.*=-")
_PUT = re.compile(r"put (.+) (?:in/on|in|on) (.+)")

_GAME_FILES = "*/*/game.tw-pddl"
_GAME_PARTS = ("pddl_domain", "grammar", "pddl_problem")
_MAX_MEGABYTES = 16
# A game has two translations. These cover 128 evaluation tasks in progress at once.
_TRANSLATIONS_KEPT = 256

# Facts that are no part of the room: the planner's own, and a record of what was looked at.
_BOOKKEEPING = ("not_", "new-axiom", "checked")


class AlfWorld(Game):
    """Score is 1 for a finished task, else 0.

    Args:
      data: The data folder. By default, where `alfworld-download` writes.
      train_split: The subfolder to train on.
      evaluation_split: The subfolder to evaluate on.
      task_types: The kinds of task to play.
      max_turns: The commands in one episode.
    """

    def __init__(
        self,
        data: str = "",
        train_split: str = "train",
        evaluation_split: str = "valid_seen",
        task_types: tuple[str, ...] = tuple(TASK_TYPES),
        max_turns: int = 10,
    ) -> None:
        self.max_turns = tasks.check_integer("max_turns", max_turns, 1, tasks.MAX_TURNS)
        task_types = _check_task_types(task_types)
        tasks.require_extra("alfworld", ("alfworld", "textworld", "fast_downward"))
        root = find_root(tasks.check_text("data", data))
        training = find_games(root, tasks.check_text("train_split", train_split), task_types)
        held_out = find_games(
            root, tasks.check_text("evaluation_split", evaluation_split), task_types
        )
        reserved = set(map(_task_and_trial, held_out))
        training = [file for file in training if _task_and_trial(file) not in reserved]
        if not training:
            raise UserError(
                f"Every game of '{train_split}' is also in '{evaluation_split}'. "
                "Give game.options.train_split and evaluation_split different splits."
            )
        self._files = (training, held_out)
        self.held_out_tasks = len(held_out)
        self._pool = _SimulatorPool()
        self.rules = (
            f"ALFWorld. You are in a house, and have {max_turns} turns to finish a task. "
            "Objects lie on or in furniture, and you can carry one at a time. "
            "Each turn, answer with one of the admissible commands, such as: go to shelf 1"
        )

    def file(self, seed: int, held_out: bool) -> Path:
        """The game file that `start` plays."""
        files = self._files[held_out]
        return files[seed % len(files)]

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Chore(self.file(seed, held_out), self._pool)


def _check_task_types(value: object) -> tuple[str, ...]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not names:
        raise UserError(
            f"game.options.task_types must list some of {', '.join(TASK_TYPES)}, not {value!r}."
        )
    for name in map(str, names):
        if name not in TASK_TYPES:
            raise unknown("ALFWorld task type", name, TASK_TYPES)
    return tuple(names)


def find_root(data: str) -> Path:
    """The folder that holds the splits. An empty `data` means where `alfworld-download` writes."""
    folder = paths.local(data or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld")
    for root in folder / "json_2.1.1", folder:
        if any(root.glob(f"*/{_GAME_FILES}")):
            return root
    raise UserError(
        f"Found no ALFWorld games in {folder}. Run `alfworld-download`, or point "
        "--config.game.options.data at the folder that holds train, valid_seen and valid_unseen."
    )


def find_games(root: Path, split: str, task_types: Collection[str]) -> list[Path]:
    """The games of a split that pass ALFWorld's standard filter, in a fixed random order.

    The filter drops tasks with sliced objects or movable receptacles, and games that are not
    marked solvable.
    """
    splits = sorted(folder.name for folder in root.iterdir() if any(folder.glob(_GAME_FILES)))
    if split not in splits:
        raise UserError(
            f"{root} has no split '{split}'. Set game.options.train_split and evaluation_split "
            f"to two of: {', '.join(splits)}."
        )
    prefixes = tuple(f"{TASK_TYPES[name]}-" for name in task_types)
    games = [
        file
        for file in (root / split).glob(_GAME_FILES)
        if file.parts[-3].startswith(prefixes)
        and "Sliced" not in file.parts[-3]
        and read_game(file).get("solvable") is True
    ]
    if not games:
        raise UserError(
            f"{root / split} has no solvable game for game.options.task_types={tuple(task_types)}."
        )
    return sorted(games, key=lambda file: tasks.fingerprint(_task_and_trial(file)))


def _task_and_trial(file: Path) -> str:
    """Names a game, wherever its file lies."""
    return "/".join(file.parts[-3:-1])


def read_game(file: Path) -> dict[str, Any]:
    game = tasks.read_json(file, _MAX_MEGABYTES)
    for part in _GAME_PARTS:
        if not isinstance(game, dict) or not isinstance(game.get(part), str):
            raise UserError(f"{file} is not an ALFWorld game: it has no text under '{part}'.")
    return game


@dataclasses.dataclass(frozen=True, slots=True)
class _Feedback:
    """What the game answers.

    Attributes:
      commands: The admissible commands.
      room: A fingerprint of where everything is, and in what condition.
    """

    text: str
    commands: tuple[str, ...]
    won: bool
    room: int


class _Simulator:
    """One TextWorld environment. Each maps a 34 MB library of its own, and never unmaps it."""

    def __init__(self) -> None:
        self.file: Path | None = None
        self._environment = new_environment(facts=True)

    def start(self, file: Path) -> _Feedback:
        if file != self.file:
            game, self.file = read_game(file), None
            try:
                self._environment.load(game)
            except (Exception, SystemExit) as error:  # The PDDL parser exits on some mistakes.
                reason = str(error).partition("\n")[0] or type(error).__name__
                raise UserError(f"TextWorld cannot load {file}: {reason}") from error
            self.file = file
        return _feedback(self._environment.reset())

    def step(self, command: str) -> _Feedback:
        return _feedback(self._environment.step(command)[0])


class _SimulatorPool:
    """Lends simulators. It grows to the most episodes that were ever in progress at once."""

    def __init__(self) -> None:
        self._idle: list[_Simulator] = []

    def take(self, file: Path) -> _Simulator:
        """A simulator that has `file` loaded if one is idle, else the one idle the longest."""
        if not self._idle:
            return _Simulator()
        files = [simulator.file for simulator in self._idle]
        return self._idle.pop(files.index(file) if file in files else 0)

    def give_back(self, simulator: _Simulator) -> None:
        self._idle.append(simulator)


def new_environment(**wanted: bool) -> Any:
    """A TextWorld environment with ALFWorld's object names, which reports the `wanted` infos."""
    textworld, environment_class, demangler_class = _import_packages()
    infos = textworld.EnvInfos(won=True, admissible_commands=True, **wanted)
    return demangler_class(environment_class(infos))


def _feedback(state: Any) -> _Feedback:
    facts = sorted(str(fact) for fact in state.facts if not fact.name.startswith(_BOOKKEEPING))
    return _Feedback(
        text=state.feedback.strip(),
        commands=tuple(command for command in state.admissible_commands if command != "help"),
        won=bool(state.won),
        room=tasks.fingerprint("\n".join(facts)),
    )


@functools.cache
def _import_packages() -> tuple[Any, Any, Any]:
    """Late, because the packages are optional and take seconds to import."""
    # Importing alfworld creates the folder that this variable names, so name one that exists.
    data = os.environ.get("ALFWORLD_DATA")
    os.environ["ALFWORLD_DATA"] = str(Path.cwd())
    try:
        import fast_downward
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
        from textworld.envs.pddl import PddlEnv
    finally:
        if data is None:
            del os.environ["ALFWORLD_DATA"]
        else:
            os.environ["ALFWORLD_DATA"] = data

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


class _Chore(Episode):
    def __init__(self, file: Path, pool: _SimulatorPool) -> None:
        self._pool = pool
        self._simulator = pool.take(file)
        self._closed = False
        self._feedback = self._simulator.start(file)
        self._opening = re.sub(r"\n+", "\n", _BANNER.sub("", self._feedback.text).strip())
        self._events: tuple[str, ...] = (self._opening,)

    def to_move(self) -> int | None:
        return None if self._feedback.won else 0

    def view(self, seat: int) -> View:
        # The last message won't do for an anchor: "You open the fridge 1" follows many pasts.
        # Only the agent changes the room, so equal fingerprints tell nothing that it cannot see.
        anchor = f"{tasks.fingerprint(self._opening):016x}-{self._feedback.room:016x}"
        if self._feedback.won:
            return View(self._events, "", (), anchor)
        commands = self._feedback.commands
        return View(self._events, f"Admissible commands: {', '.join(commands)}", commands, anchor)

    def play(self, action: str) -> None:
        assert not self._closed, "The simulator may be playing another episode by now."
        admissible = {_canonical(command): command for command in self._feedback.commands}
        command = admissible.get(_canonical(action))
        if command is None or self._feedback.won:
            raise IllegalAction(action)
        self._feedback = self._simulator.step(command)
        self._events += (f"> {command}\n{self._feedback.text}",)
        if self._feedback.won:
            self._events += ("The task is done.",)

    def outcome(self, seat: int) -> Outcome:
        return _SUCCESS if self._feedback.won else Outcome()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._pool.give_back(self._simulator)


def _canonical(command: str) -> str:
    """Older game files say "put X in/on Y" for "move X to Y". Either is understood in both."""
    command = " ".join(command.lower().split())
    put = _PUT.fullmatch(command)
    return f"move {put[1]} to {put[2]}" if put else command
