"""A weighted set of opponents, and draws from it."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence

from mage_jax import seeds
from mage_jax.errors import UserError
from mage_jax.rollout.records import NOBODY, Contestant
from mage_jax.settings import Settings

Pool = Mapping[Contestant, float]  # The weights sum to 1.

MIRROR = Contestant("mirror", scripted=False)  # The agent's current weights.
SNAPSHOTS = Contestant("snapshots", scripted=False)  # Stands for a draw among the snapshots.
_OUTSIDERS = ("run:", "model:")


def contestant(name: str) -> Contestant:
    is_model = name in (MIRROR.name, SNAPSHOTS.name) or name.startswith(("snapshot:", *_OUTSIDERS))
    return Contestant(name, scripted=not is_model)


def outsiders(settings: Settings) -> list[Contestant]:
    """The models from other runs or from Hugging Face that training or evaluation plays."""
    named = {**parse_pool(settings.eval.opponents), **parse_pool(settings.population.opponents)}
    return [each for each in named if each.name.startswith(_OUTSIDERS)]


def snapshot(step: int) -> Contestant:
    """The run's own policy as it was after `step`."""
    return contestant(f"snapshot:{step}")


def parse_pool(entries: Sequence[str]) -> Pool:
    """Reads entries like `mcts:100=8`; a bare name has weight 1. No entries is a game alone."""
    weights: dict[Contestant, float] = {}
    for entry in entries:
        name, equals, number = entry.rpartition("=") if "=" in entry else (entry, "", "1")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf:
            raise UserError(f"The opponent '{entry}' needs a positive weight after '{equals}'.")
        opponent = contestant(name.strip())
        if opponent in weights:
            raise UserError(f"The opponent '{opponent.name}' is listed twice.")
        weights[opponent] = weight
    return normalised(weights or {NOBODY: 1.0})


def fixed_part(pool: Pool) -> Pool:
    """The opponents that stay the same through a run, on which scores can be compared."""
    fixed = {each: weight for each, weight in pool.items() if each not in (MIRROR, SNAPSHOTS)}
    return normalised(fixed or {MIRROR: 1.0})


def normalised(weights: Mapping[Contestant, float]) -> Pool:
    total = sum(weights.values())
    return {opponent: weight / total for opponent, weight in weights.items() if weight > 0}


def draw_opponents(pool: Pool, count: int, seed: int) -> list[Contestant]:
    """Systematic sampling: each opponent gets its share rounded up or down, exact on average."""
    opponents, bounds = list(pool), list(itertools.accumulate(pool.values()))[:-1]
    offset = seeds.uniform(seed, 0)
    return [opponents[bisect.bisect(bounds, (index + offset) / count)] for index in range(count)]
