"""Repeated rock-paper-scissors against 43 tournament bots (Lanctot et al., arXiv 2303.03196).

Each throw is an episode, so a match is a meta-episode. The bots come with OpenSpiel.
"""

import ctypes
import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any

import pyspiel

from mage_jax.errors import unknown
from mage_jax.games.protocol import (
    AdaptiveOpponent,
    Episode,
    Game,
    Opponent,
    Outcome,
    SimultaneousEpisode,
    View,
)

BOTS = tuple(sorted(pyspiel.roshambo_bot_names()))
_THROWS = ("rock", "paper", "scissors")  # In OpenSpiel's order, where each beats the one before.
_MATCH_THROWS = 1000  # The bots size their tables by this, and one overruns them if it is less.
_CHOOSING = View((), "", _THROWS, "throw")
_OUTCOMES = (Outcome(), Outcome(1.0, 1.0, True), Outcome(-1.0, -1.0))
_RESULTS = ("draw", "win", "lose")


class Roshambo(Game):
    """A throw scores 1, 0 or −1."""

    rules = (
        "Throw rock, paper or scissors, where each beats the one before and rock beats scissors."
    )
    max_turns = 2
    seats = 2
    forfeit = _OUTCOMES[-1]
    reward_structure = "zero_sum"

    def start(self, seed: int, held_out: bool) -> "Throw":
        return Throw()

    def opponent(self, name: str) -> Opponent:
        if name not in BOTS:
            raise unknown("bot", name, BOTS)
        return Bot(name)


class Throw(SimultaneousEpisode):
    """Both seats throw at once."""

    thrown: tuple[int, ...] = ()

    def movers(self) -> Sequence[int]:
        return () if self.thrown else (0, 1)

    def resolve(self, actions: Mapping[int, str]) -> None:
        self.thrown = (_THROWS.index(actions[0]), _THROWS.index(actions[1]))

    def view(self, seat: int) -> View:
        return _result(self.thrown[seat], self.thrown[1 - seat]) if self.thrown else _CHOOSING

    def outcome(self, seat: int) -> Outcome:
        return _OUTCOMES[(self.thrown[seat] - self.thrown[1 - seat]) % 3 if self.thrown else 0]


@functools.cache
def _result(own: int, other: int) -> View:
    event = f"You {_RESULTS[(own - other) % 3]} with {_THROWS[own]} against {_THROWS[other]}."
    return View((event,), "", (), "over")


class Bot(AdaptiveOpponent):
    """A tournament bot. It starts a new match after 1,000 throws, or after a forfeit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._match: _Match | None = None

    def act(self, episode: Episode, rng: random.Random) -> str:
        if self._match is None:
            self._match = _Match(self._name, rng.getrandbits(31))
        return _THROWS[self._match.next_throw()]

    def remember(self, episode: Episode, seat: int) -> None:
        assert isinstance(episode, Throw)
        if self._match and episode.thrown:
            self._match.state.apply_actions([episode.thrown[seat], episode.thrown[1 - seat]])
        if self._match and (not episode.thrown or self._match.state.is_terminal()):
            self._match = None


class _Match:
    """OpenSpiel's bot in the first seat of its own game.

    The bots draw from the C library's one global generator. So that matches can be interleaved and
    still replay from their seeds, each has a state of that generator, which it swaps in to throw.
    """

    def __init__(self, name: str, seed: int) -> None:
        self.state = _repeated_game().new_initial_state()
        self._generator = ctypes.create_string_buffer(128)
        outer = _libc().initstate(seed, self._generator, ctypes.c_size_t(len(self._generator)))
        try:
            self._bot = pyspiel.make_roshambo_bot(0, name, _MATCH_THROWS)
        finally:
            _libc().setstate(outer)

    def next_throw(self) -> int:
        outer = _libc().setstate(self._generator)
        try:
            return self._bot.step(self.state)
        finally:
            _libc().setstate(outer)


@functools.cache
def _repeated_game() -> pyspiel.Game:
    return pyspiel.load_game(
        f"repeated_game(stage_game=matrix_rps(),num_repetitions={_MATCH_THROWS})"
    )


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.initstate.restype = libc.setstate.restype = ctypes.c_void_p
    libc.setstate.argtypes = [ctypes.c_void_p]
    return libc
