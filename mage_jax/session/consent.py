"""A work directory runs the code that it names only if this user has named that code too.

Training notes each piece of code under the user's home folder, where no work directory can write.
"""

import hashlib
import importlib.util
import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from mage_jax import paths
from mage_jax.config import mixture
from mage_jax.config.settings import Settings
from mage_jax.errors import UserError, printable
from mage_jax.games import registry
from mage_jax.population.pool import named_opponents
from mage_jax.rollout.contestants import Script

Part = Literal["games", "opponents", "prompts", "learning"]
SERVING: tuple[Part, ...] = ("prompts",)
PLAYING: tuple[Part, ...] = ("games", "opponents", *SERVING)
TRAINING: tuple[Part, ...] = (*PLAYING, "learning")


def named_code(settings: Settings, parts: Collection[Part] = TRAINING) -> list[str]:
    """The import path of all that these `parts` of `settings` would run."""
    games = [each.game for each in mixture.split(settings).values()]
    scripts = [each.name for each in named_opponents(settings) if isinstance(each, Script)]
    named = {
        "games": [registry.imported_by(game.name, game.options) for game in games],
        "opponents": filter(registry.names_class, scripts),
        "prompts": [settings.prompts.builder, settings.rollout.memory],
        "learning": [settings.loss.name, settings.credit.function],
    }
    return list(dict.fromkeys(name for part in parts for name in named[part] if ":" in name))


def record(settings: Settings) -> None:
    """Notes that this user trains with the code that `settings` name."""
    try:
        for name in named_code(settings):
            _record_of(name).parent.mkdir(parents=True, exist_ok=True)
            _record_of(name).write_text(f"{name}\n")
    except OSError as error:
        logging.getLogger(__name__).warning("Opening this run will take --trust-code: %s", error)


def check(code: Iterable[str]) -> None:
    """Raises `UserError` that lists any of `code` with which this user has never trained."""
    if unknown := [name for name in code if not _record_of(name).exists()]:
        listed = "".join(f"\n  {printable(name)}" for name in unknown)
        raise UserError(
            f"This run would execute code that you have not named:{listed}\nRead it first. Then"
            " pass --trust-code, or trust_code=True in Python."
        )


def file_of(name: str) -> Path | None:
    """Where the code at the import path `name` is, or its package. It imports nothing."""
    source = name.rpartition(":")[0]
    if source.endswith(".py"):
        return paths.local(source).resolve()
    package = source.partition(".")[0]
    is_findable = package.isidentifier() and package != "__main__"
    found = importlib.util.find_spec(package) if is_findable else None
    place = next(iter(found.submodule_search_locations or ()), found.origin) if found else None
    return Path(place) if place else None


def _record_of(name: str) -> Path:
    """A module's name means other code in another folder, so its place is part of the record."""
    identity = os.fsencode(f"{paths.absolute_import_path(name)} in {file_of(name)}")
    state = paths.local(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    return state / "mage_jax/trusted" / hashlib.sha256(identity).hexdigest()
