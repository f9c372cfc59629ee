"""A weighted set of opponents, and draws from it."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.errors import UserError
from mage_jax.rollout.contestants import (
    MIRROR,
    NOBODY,
    SNAPSHOTS,
    Contestant,
    OtherRun,
    Pretrained,
    parse_contestant,
)

Pool = Mapping[Contestant, float]  # The weights sum to 1.


def parse_pool(entries: Sequence[str]) -> Pool:
    """Reads entries like `mcts:100=8`; a bare name has weight 1. No entries is a game alone."""
    weights: dict[Contestant, float] = {}
    for entry in entries:
        opponent, weight = _parse_entry(entry)
        if opponent in weights:
            raise UserError(f"The opponent '{opponent.name}' is listed twice.")
        weights[opponent] = weight
    return normalised(weights or {NOBODY: 1.0})


def _parse_entry(entry: str) -> tuple[Contestant, float]:
    name, equals, number = entry.rpartition("=") if "=" in entry else (entry, "", "1")
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise UserError(f"The opponent '{entry}' needs a positive weight after '{equals}'.")
    return parse_contestant(name.strip()), weight


def with_absolute_paths(entries: Sequence[str]) -> tuple[str, ...]:
    """`entries` with their files and folders named absolutely, and otherwise as written."""
    opponents = (_parse_entry(entry)[0] for entry in entries)
    return tuple(
        entry.replace(opponent.name, opponent.with_absolute_paths().name, 1)
        for entry, opponent in zip(entries, opponents, strict=True)
    )


def outsiders(settings: Settings) -> list[Contestant]:
    """The models from other runs or from Hugging Face that training or evaluation plays."""
    named = {**parse_pool(settings.eval.opponents), **parse_pool(settings.population.opponents)}
    return [each for each in named if isinstance(each, OtherRun | Pretrained)]


def evaluated_opponents(settings: Settings) -> list[Contestant]:
    """The fixed part of the training pool, and then the held-out opponents."""
    held_out = parse_pool(settings.eval.opponents) if settings.eval.opponents else {}
    return [*fixed_part(parse_pool(settings.population.opponents)), *held_out]


def fixed_part(pool: Pool) -> Pool:
    """The opponents that stay the same through a run, on which scores can be compared."""
    fixed = {each: weight for each, weight in pool.items() if each not in (MIRROR, SNAPSHOTS)}
    return normalised(fixed or {MIRROR: 1.0})


def normalised(weights: Mapping[Contestant, float]) -> Pool:
    """`weights` scaled to sum to 1, without the opponents that have none."""
    total = sum(weights.values())
    return {opponent: weight / total for opponent, weight in weights.items() if weight > 0}


def draw_opponents(pool: Pool, count: int, seed: int) -> list[Contestant]:
    """Systematic sampling: each opponent gets its share rounded up or down, exact on average."""
    opponents, bounds = list(pool), list(itertools.accumulate(pool.values()))[:-1]
    offset = seeds.uniform(seed, 0)
    return [opponents[bisect.bisect(bounds, (index + offset) / count)] for index in range(count)]
