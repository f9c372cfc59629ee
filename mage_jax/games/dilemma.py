"""The prisoner's dilemma. An episode is one round, so a meta-episode is the iterated game."""

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence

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
    Yardsticks,
)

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
    """Reward and score are the points. Success is doing at least as well as by mutual help."""

    rules = (
        "You and they each cooperate or defect, unseen. If both cooperate, each gets 3, and if "
        "both defect, each gets 1. Otherwise the defector gets 5 and the other 0."
    )
    seats = 2
    max_turns = 3
    deals = 1
    reward_structure = "general_sum"

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Round()

    def opponent(self, name: str) -> Opponent:
        if name not in _RULES:
            raise unknown("opponent", name, [*_RULES, "random"])
        return _Strategy(_RULES[name])

    def yardsticks(
        self, pool: Sequence[tuple[Opponent, float]], episodes: int, redeal: bool
    ) -> Yardsticks | None:
        return exact_yardsticks(self, pool, episodes, redeal)


class _Round(SimultaneousEpisode):
    def __init__(self) -> None:
        self.moves: Mapping[int, str] = {}

    def movers(self) -> Sequence[int]:
        return () if self.moves else (0, 1)

    def resolve(self, actions: Mapping[int, str]) -> None:
        self.moves = actions

    def view(self, seat: int) -> View:
        if not self.moves:
            return View((), "", ACTIONS, "")
        return View((f"You {self.moves[seat]}, and they {self.moves[1 - seat]}.",), "", (), "")

    def outcome(self, seat: int) -> Outcome:
        points = _POINTS[self.moves[seat], self.moves[1 - seat]] if self.moves else 0
        return Outcome(points, points, points >= 3)


@dataclasses.dataclass
class _Strategy(AdaptiveOpponent):
    defects: _Rule
    own: tuple[str, ...] = ()
    other: tuple[str, ...] = ()
    deterministic = True

    def fresh(self) -> "_Strategy":
        return _Strategy(self.defects)

    def act(self, episode: Episode, rng: random.Random) -> str:
        return DEFECT if self.defects(self.own, self.other) else COOPERATE

    def remember(self, episode: Episode, seat: int) -> None:
        assert isinstance(episode, _Round)
        if episode.moves:  # A forfeited round has none.
            self.own += (episode.moves[seat],)
            self.other += (episode.moves[1 - seat],)
