"""Notices when a file that a run depends on, and does not hold, has changed."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

from mage_jax import paths, user_code
from mage_jax.config import mixture
from mage_jax.config.settings import SCRIPTED, Settings
from mage_jax.errors import UserError, printable
from mage_jax.games import registry
from mage_jax.games.chat.task_set import TaskSet
from mage_jax.games.protocol import Game
from mage_jax.models.hub import read_json
from mage_jax.population.pool import outsiders
from mage_jax.rollout.contestants import OtherRun, Pretrained
from mage_jax.session import consent
from mage_jax.workdir import storage
from mage_jax.workdir.layout import Workdir


def store(workdir: Workdir, settings: Settings, games: Iterable[Game]) -> None:
    """Records the user's code, the games' data and outside opponents as they are now."""
    data = (str(game.file.absolute()) for game in games if isinstance(game, TaskSet) and game.file)
    files = {path: paths.fingerprint(path) for path in [*_files(settings), *data]}
    stored = _read(workdir) | {"files": files}
    storage.write(workdir.fingerprints, json.dumps(stored, indent=2) + "\n")


def list_changes(workdir: Workdir) -> None:
    """Says which of those differ from when the run last trained."""
    for path, then in _read(workdir).get("files", {}).items():
        if paths.fingerprint(path) not in (then, None):
            message = "%s has changed since this run last trained."
            logging.getLogger(__name__).warning(message, printable(path))


def hold_warm_start_data(workdir: Workdir, settings: Settings) -> None:
    """Records the examples of a warm start that begins, and refuses others for one that goes on."""
    if (source := settings.warm_start.source) == SCRIPTED:
        return
    location = storage.resolve(source)
    now = paths.fingerprint(Workdir(location).transcripts if location.is_dir() else location)
    stored = _read(workdir) if workdir.has_trained() else {}
    if stored.get("warm_start", now) != now:
        raise UserError(
            f"{source} has changed since the warm start of {workdir.root} began. Put it back as it"
            " was, or choose a new --workdir."
        )
    storage.write(workdir.fingerprints, json.dumps(_read(workdir) | {"warm_start": now}) + "\n")


def _files(settings: Settings) -> list[str]:
    code = filter(None, map(consent.file_of, consent.named_code(settings)))
    files = [str(each) for file in code for each in user_code.imported_beside(file)]
    for each in mixture.split(settings).values():
        files += registry.named_files(each.game.name, each.game.options).values()
    for opponent in outsiders(settings):
        if isinstance(opponent, Pretrained) and opponent.is_on_disk():
            files += (str(each) for each in sorted(Path(opponent.source).glob("*.safetensors")))
        elif isinstance(opponent, OtherRun):
            checkpoints = Workdir(opponent.workdir).checkpoints
            files.append(
                str(checkpoints if opponent.step is None else checkpoints / str(opponent.step))
            )
    return list(dict.fromkeys(files))


def _read(workdir: Workdir) -> dict:
    """Runs of format 1 have none until they train again."""
    return read_json(workdir.fingerprints) if workdir.fingerprints.exists() else {}
