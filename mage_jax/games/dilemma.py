"""The iterated prisoner's dilemma, against scripts that remember earlier episodes."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from mage_jax.errors import unknown
from mage_jax.games.enumeration import exact_yardsticks
from mage_jax.games.protocol import (
    AdaptiveOpponent,
    Episode,
    Game,
    Opponent,
    Outcome,
    SimultaneousEpisode,
    View,
)
from mage_jax.games.tasks import read_count

COOPERATE, DEFECT = ACTIONS = ("cooperate", "defect")
_POINTS = {
    (COOPERATE, COOPERATE): 3,
    (COOPERATE, DEFECT): 0,
    (DEFECT, COOPERATE): 5,
    (DEFECT, DEFECT): 1,
}

# Whether to defect, given the script's own earlier moves and the other seat's.
_Rule = Callable[[Sequence[str], Sequence[str]], bool]
_RULES: dict[str, _Rule] = {
    "always_cooperate": lambda own, other: False,
    "always_defect": lambda own, other: True,
    "tit_for_tat": lambda own, other: DEFECT in other[-1:],
    "tit_for_two_tats": lambda own, other: other[-2:].count(DEFECT) == 2,
    "grudger": lambda own, other: DEFECT in other,
    "win_stay_lose_shift": lambda own, other: own[-1:] != other[-1:],
}


class PrisonersDilemma(Game):
    """Reward and score are the points. Success is doing at least as well as by mutual help.

    Args:
      rounds: In one episode. The scripts carry what they remember from one episode to the next.
    """

    seats = 2
    deals = 1
    reward_structure = "general_sum"
    yardsticks = exact_yardsticks

    def __init__(self, rounds: int = 3) -> None:
        self.rounds = read_count("rounds", rounds)
        self.max_turns = rounds + 2
        self.rules = (
            "In each round, you and they cooperate or defect, unseen. If both cooperate, each gets "
            "3, and if both defect, each gets 1. Otherwise the defector gets 5 and the other 0. "
            f"An episode has {rounds} round{'s' * (rounds > 1)}."
        )

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Match(self.rounds)

    def opponent(self, name: str) -> Opponent:
        if name not in _RULES:
            raise unknown("opponent", name, [*_RULES, "random"])
        return _Strategy(_RULES[name])


class _Match(SimultaneousEpisode):
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self.moves: tuple[tuple[str, ...], ...] = ((), ())  # Of each seat.

    def movers(self) -> Sequence[int]:
        return (0, 1) if len(self.moves[0]) < self._rounds else ()

    def resolve(self, actions: Mapping[int, str]) -> None:
        self.moves = tuple((*self.moves[seat], actions[seat]) for seat in (0, 1))

    def view(self, seat: int) -> View:
        events = tuple(f"You {own}, and they {other}." for own, other in self._pairs(seat))
        return View(events, "", ACTIONS if self.movers() else (), " ".join(events))

    def outcome(self, seat: int) -> Outcome:
        points = sum(_POINTS[pair] for pair in self._pairs(seat))
        return Outcome(points, points, points >= _POINTS[COOPERATE, COOPERATE] * self._rounds)

    def _pairs(self, seat: int) -> Iterator[tuple[str, str]]:
        return zip(self.moves[seat], self.moves[1 - seat], strict=True)


@dataclasses.dataclass
class _Strategy(AdaptiveOpponent):
    defects: _Rule
    own: tuple[str, ...] = ()
    other: tuple[str, ...] = ()
    deterministic = True

    def act(self, episode: Episode, rng: random.Random) -> str:
        seat = episode.to_move()
        assert seat is not None
        return DEFECT if self.defects(*self._all_moves(episode, seat)) else COOPERATE

    def remember(self, episode: Episode, seat: int) -> None:
        self.own, self.other = self._all_moves(episode, seat)

    def _all_moves(self, episode: Episode, seat: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        assert isinstance(episode, _Match)
        return self.own + episode.moves[seat], self.other + episode.moves[1 - seat]
