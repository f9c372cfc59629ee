"""A task small enough to work out by hand, and versions of it that go wrong."""

import os
import signal
import sys
import time
from pathlib import Path

from mage_jax import Episode, Game, IllegalAction, Outcome, View


class Climb(Episode):
    def __init__(self, game, top):
        self._game, self._top, self._height = game, top, 0
        self._events = [f"The top is at {top}."]

    def to_move(self):
        return None if self._height == self._top else 0

    def view(self, seat):
        situation = f"You are at {self._height}."
        return View(tuple(self._events), situation, ("up", "up two", "wait"), situation)

    def play(self, action):
        self._game.before_move()
        if action not in ("up", "up two", "wait"):
            raise IllegalAction(action)
        self._height = min(self._top, self._height + {"up": 1, "up two": 2, "wait": 0}[action])
        self._events.append(f"Move {len(self._events)} was {action}.")

    def outcome(self, seat):
        return Outcome(10.0 * self._height, float(self._height), self._height == self._top)

    def close(self):
        self._game.closed += 1


class Ladder(Game):
    """Each rung pays 10. The top is at 2 for an even seed and at 3 for an odd one."""

    rules = "Climb to the top."
    max_turns = 4
    closed = 0

    def start(self, seed, held_out):
        return Climb(self, 2 + seed % 2)

    def before_move(self):
        pass


class Faulty(Ladder):
    """Goes wrong in a game worker, but not in the probing that comes before a run.

    Args:
      pid_file: Where the game worker writes its process id, just before it goes wrong.
    """

    def __init__(self, fault, pid_file=""):
        self._fault, self._pid_file = fault, pid_file

    def before_move(self):
        if "mage_jax.session" in sys.modules:
            return
        if self._pid_file:
            Path(f"{self._pid_file}.partial").write_text(str(os.getpid()))
            Path(f"{self._pid_file}.partial").replace(self._pid_file)
        match self._fault:
            case "raise":
                raise ZeroDivisionError("the ladder broke")
            case "hang":
                time.sleep(3600)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "print":
                print("a word from the game", flush=True)
            case "need_no_jax":
                assert not {"jax", "jaxlib", "flax", "torch"} & sys.modules.keys()


class Stipend(Ladder):
    """Every episode pays 1, whatever is done in it."""

    def start(self, seed, held_out):
        episode = Climb(self, 2)
        episode.outcome = lambda seat: Outcome(1.0, 1.0, True)
        return episode


class Password(Ladder):
    """Two seats, and open actions that no guess gets right."""

    seats = 2

    def start(self, seed, held_out):
        episode = Climb(self, 2)
        episode.view = lambda seat: View(("Say it.",), "", (), "")
        return episode
