"""Bernoulli bandits, as in RL² (Duan et al., arXiv 1611.02779). Each pull is an episode."""

import copy
import functools
import random
import string

from mage_jax import seeds
from mage_jax.errors import UserError, unknown
from mage_jax.games.protocol import (
    AdaptiveOpponent,
    Episode,
    Game,
    IllegalAction,
    Opponent,
    Outcome,
    View,
)

_OUTCOMES = (Outcome(), Outcome(1.0, 1.0, True))


class Bandit(Game):
    """Each arm pays 1 with a probability that is uniform in 0 to 1, and lasts the meta-episode."""

    max_turns = 1

    def __init__(self, arms: int = 5) -> None:
        if not isinstance(arms, int) or not 2 <= arms <= len(string.ascii_uppercase):
            raise UserError(f"A bandit has from 2 to 26 arms, not {arms!r}.")
        self.arms = tuple(string.ascii_uppercase[:arms])
        self.rules = f"Pull an arm from A to {self.arms[-1]}. Each pays 1 with a chance of its own."
        self.chances = dict.fromkeys(self.arms, 0.5)
        self.choosing = View((), "", self.arms, "pull")

    def with_task(self, seed: int, held_out: bool) -> "Bandit":
        task, stream = copy.copy(self), seeds.derive("arms", seed, held_out)
        task.chances = {arm: seeds.uniform(stream, index) for index, arm in enumerate(self.arms)}
        return task

    def start(self, seed: int, held_out: bool) -> "Pull":
        return Pull(self, seeds.uniform(seed, 0))

    def opponent(self, name: str) -> Opponent:
        """A bandit has no other seat. These scripts are baselines for `eval --policy`."""
        scripts = {"thompson": Thompson, "greedy": Greedy}
        if name not in scripts:
            raise unknown("bandit script", name, scripts)
        return scripts[name](self.arms)


class Pull(Episode):
    """An arm pays if its chance exceeds `luck`, so the members of a group are equally lucky."""

    def __init__(self, game: Bandit, luck: float) -> None:
        self._game, self._luck = game, luck
        self.arm = ""
        self.paid = 0

    def to_move(self) -> int | None:
        return None if self.arm else 0

    def view(self, seat: int) -> View:
        return _result(self.arm, self.paid) if self.arm else self._game.choosing

    def play(self, action: str) -> None:
        if action not in self._game.chances:
            raise IllegalAction(action)
        self.arm, self.paid = action, int(self._luck < self._game.chances[action])

    def outcome(self, seat: int) -> Outcome:
        return _OUTCOMES[self.paid]


@functools.cache
def _result(arm: str, paid: int) -> View:
    return View((f"{arm} pays {paid}.",), "", (), "over")


class _Bayesian(AdaptiveOpponent):
    """Keeps the Beta posterior of each arm's chance, from the uniform prior."""

    def __init__(self, arms: tuple[str, ...]) -> None:
        self.posteriors = {arm: [1, 1] for arm in arms}

    def remember(self, episode: Episode, seat: int) -> None:
        assert isinstance(episode, Pull)
        self.posteriors[episode.arm][1 - episode.paid] += 1


class Thompson(_Bayesian):
    """Pulls the arm with the best sample from its posterior."""

    def act(self, episode: Episode, rng: random.Random) -> str:
        return max(self.posteriors, key=lambda arm: rng.betavariate(*self.posteriors[arm]))


class Greedy(_Bayesian):
    """Pulls the arm with the best posterior mean."""

    deterministic = True

    def act(self, episode: Episode, rng: random.Random) -> str:
        means = {arm: paid / (paid + unpaid) for arm, (paid, unpaid) in self.posteriors.items()}
        return max(means, key=means.__getitem__)
