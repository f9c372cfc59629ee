"""The games of a run, as one mapping from their labels.

A config spells one game at its top and the others in `game.mixture`. Only this file knows that.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.config.validation import MIXTURE, freeze
from mage_jax.errors import UserError, unknown

MAIN = ""  # The label of the game at the top, which commands that play one game take.
# For each key of an entry in `game.mixture`, the section and field that it stands for.
_KEYS = {
    "name": ("game", "name"),
    "options": ("game", "options"),
    "weight": ("game", "weight"),
    "reward_scale": ("game", "reward_scale"),
    "opponents": ("population", "opponents"),
    "eval_opponents": ("eval", "opponents"),
}


def split(settings: Settings) -> dict[str, Settings]:
    """The settings of each game as if it were alone, by label."""
    main = dataclasses.replace(settings, game=dataclasses.replace(settings.game, mixture={}))
    games = {MAIN: main}
    for label, entry in sorted(settings.game.mixture.items()):
        if not re.fullmatch(r"[\w-]+", label):
            raise UserError(
                f"In {MIXTURE}.{label}: A label is made of letters, digits, '_' and '-'."
            )
        with blaming(label):
            games[label] = _read_entry(main, entry)
    return games


def join(games: dict[str, Settings]) -> Settings:
    """The inverse of `split`."""
    mixture = {
        label: {key: getattr(getattr(each, part), field) for key, (part, field) in _KEYS.items()}
        for label, each in games.items()
        if label != MAIN
    }
    main = games[MAIN]
    return dataclasses.replace(main, game=dataclasses.replace(main.game, mixture=mixture))


def only(settings: Settings, label: str) -> Settings:
    """The settings of the game `label` alone, for a command that plays one game."""
    games = split(settings)
    if label not in games:
        if len(games) == 1:
            raise UserError(f"There is no game '{label}', since {MIXTURE} is empty.")
        raise unknown(f"game of {MIXTURE}", label, filter(None, games))
    chosen = games[label]
    return dataclasses.replace(chosen, game=dataclasses.replace(chosen.game, weight=1.0))


def seed_of(label: str, seed: int) -> int:
    """The seed of a game's matchups, which adding other games to the run leaves as it is."""
    return seed if label == MAIN else seeds.derive(seed, "game", label)


def metric_prefix(label: str) -> str:
    """What the names of a game's metrics start with."""
    return "" if label == MAIN else f"game/{label}/"


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Has a `UserError` in the block say where in the config the game is."""
    try:
        yield
    except UserError as error:
        if label == MAIN:
            raise
        raise UserError(f"In {MIXTURE}.{label}: {error}") from error


def _read_entry(main: Settings, entry: Any) -> Settings:
    if not isinstance(entry, dict) or "name" not in entry:
        raise UserError(f"A game is a dictionary with at least a 'name', not {entry!r}.")
    sections: dict[str, dict[str, Any]] = {"game": {}, "population": {}, "eval": {}}
    for key, value in entry.items():
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
        part, field = _KEYS[key]
        if field == "opponents" and isinstance(value, str):  # As a flag gives them.
            value = tuple(filter(None, map(str.strip, value.split(","))))
        sections[part][field] = value
    own = freeze(sections)
    for part, field in _KEYS.values():
        value = getattr(getattr(own, part), field)
        section = dataclasses.replace(getattr(main, part), **{field: value})
        main = dataclasses.replace(main, **{part: section})
    return main
