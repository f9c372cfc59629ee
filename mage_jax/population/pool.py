"""A weighted set of opponents, and draws from it."""

import bisect
import itertools
import math
import random
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from mage_jax import seeds
from mage_jax.config.mixture import split
from mage_jax.config.settings import Settings
from mage_jax.errors import UserError
from mage_jax.rollout.contestants import (
    MIRROR,
    NOBODY,
    SNAPSHOTS,
    Contestant,
    Lineup,
    OtherRun,
    Pretrained,
    parse_contestant,
)

Pool = Mapping[Contestant, float]  # The weights sum to 1.
T = TypeVar("T")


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
    """A path may hold '=': what follows is no weight if the path exists, or goes on after it."""
    name, equals, number = entry.rpartition("=")
    if not equals or re.search(r"[:@]|/\D", number) or _is_on_disk(entry):
        name, number = entry, "1"
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if not 1e-100 <= weight <= 1e100:  # So that no sum overflows, and no share becomes 0.
        raise UserError(
            f"The opponent '{entry}' needs a positive weight after '{equals}' (1e-100 to 1e100)."
        )
    return parse_contestant(name.strip()), weight


def _is_on_disk(entry: str) -> bool:
    try:
        return parse_contestant(entry.strip()).is_on_disk()
    except UserError:  # With its weight, the entry is nobody's name.
        return False


def with_absolute_paths(entries: Sequence[str]) -> tuple[str, ...]:
    """`entries` with their files and folders named absolutely, and otherwise as written."""
    opponents = (_parse_entry(entry)[0] for entry in entries)
    return tuple(
        entry.replace(opponent.name, opponent.with_absolute_paths().name, 1)
        for entry, opponent in zip(entries, opponents, strict=True)
    )


def outsiders(settings: Settings) -> list[Contestant]:
    """The models from other runs or from Hugging Face that training or evaluation plays."""
    return [each for each in named_opponents(settings) if isinstance(each, OtherRun | Pretrained)]


def named_opponents(settings: Settings, held_out: bool = True) -> list[Contestant]:
    """The training opponents of every game of the run, and if `held_out`, those of evaluation."""
    named: list[Contestant] = []
    for each in split(settings).values():
        named += parse_pool(each.eval.opponents) if held_out else ()
        named += parse_pool(each.population.opponents)
    return list(dict.fromkeys(named))


def evaluated_opponents(settings: Settings) -> list[Contestant]:
    """The fixed part of the training pool, and then the held-out opponents."""
    held_out = parse_pool(settings.eval.opponents) if settings.eval.opponents else {}
    return [*fixed_part(parse_pool(settings.population.opponents)), *held_out]


def fixed_part(pool: Pool) -> Pool:
    """The opponents that stay the same through a run, on which scores can be compared."""
    fixed = {each: weight for each, weight in pool.items() if each not in (MIRROR, SNAPSHOTS)}
    return normalised(fixed or {MIRROR: 1.0})


def normalised(weights: Mapping[T, float]) -> Mapping[T, float]:
    """`weights` scaled to sum to 1, without the entries that have none."""
    total = sum(weights.values())
    return {each: weight / total for each, weight in weights.items() if weight > 0}


def draw(shares: Mapping[T, float], count: int, seed: int) -> list[T]:
    """Systematic sampling: each entry gets its share rounded up or down, exact on average."""
    entries, bounds = list(shares), list(itertools.accumulate(shares.values()))[:-1]
    offset = seeds.uniform(seed, 0)
    return [entries[bisect.bisect(bounds, (index + offset) / count)] for index in range(count)]


def draw_lineups(pool: Pool, seats: int, count: int, seed: int) -> list[Lineup]:
    """Opponents for `count` tables of so many `seats`, each seat drawn apart from the others."""
    columns = [draw(pool, count, seed)] if seats > 1 else []
    for place in range(2, seats):
        own = seeds.derive(seed, place)
        columns.append(random.Random(own).sample(draw(pool, count, own), count))
    return [tuple(column[index] for column in columns) for index in range(count)]
