"""Splits the settings of a run with several games into those of each game."""

import dataclasses
import re
from typing import Any

from mage_jax.config.settings import Settings
from mage_jax.config.validation import MIXTURE, freeze
from mage_jax.errors import UserError, unknown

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
    """The settings of each game as if it were alone, by label. The main game's label is empty."""
    main = dataclasses.replace(settings, game=dataclasses.replace(settings.game, mixture={}))
    games = {"": main}
    for label, entry in sorted(settings.game.mixture.items()):
        try:
            games[label] = _read_entry(main, label, entry)
        except UserError as error:
            raise UserError(f"In {MIXTURE}.{label}: {error}") from error
    return games


def join(games: dict[str, Settings]) -> Settings:
    """The inverse of `split`."""
    mixture = {
        label: {key: getattr(getattr(each, part), field) for key, (part, field) in _KEYS.items()}
        for label, each in games.items()
        if label
    }
    main = games[""]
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


def _read_entry(main: Settings, label: str, entry: Any) -> Settings:
    if not re.fullmatch(r"[\w-]+", label):
        raise UserError("A label is made of letters, digits, '_' and '-'.")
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
