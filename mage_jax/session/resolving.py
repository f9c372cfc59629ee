"""Settles which settings a command runs with, from a config, a run's own or both."""

import dataclasses
import logging

from ml_collections import ConfigDict

from mage_jax import paths
from mage_jax.config import mixture
from mage_jax.config.checking import freeze
from mage_jax.config.prompt_file import with_file_read
from mage_jax.config.sections.devices import MeshSettings
from mage_jax.config.sections.learning import SCRIPTED
from mage_jax.config.settings import Settings
from mage_jax.errors import UserError
from mage_jax.games.loading import BUILT_IN, PATH_OPTIONS
from mage_jax.population import pool
from mage_jax.session import sources
from mage_jax.workdir import storage
from mage_jax.workdir.layout import Workdir


def for_training(config: ConfigDict, workdir: Workdir) -> Settings:
    """The settings of `config`, provided that any run in `workdir` can go on under them."""
    settings = _self_contained(freeze(config))
    if workdir.has_trained():
        for change in workdir.check_resumable(settings):
            logging.getLogger(__name__).info("%s.", change)
    return settings


def for_playing(config: ConfigDict | None, workdir: Workdir | None) -> Settings:
    """The settings of `config`, or else the run's own, on whatever devices are here."""
    own = workdir.read_settings() if workdir else None
    settings = own if config is None else _self_contained(freeze(config))
    if settings is None:
        raise UserError("Give a work directory, or a config for an untrained model.")
    if workdir and own:  # In play the seed does nothing but rebuild the run's starting weights.
        settings = dataclasses.replace(settings, seed=own.seed)
        workdir.check_same_model(settings)
    sampler = settings.sampler
    if own and sampler.replicas == own.sampler.replicas:  # They were chosen for other devices.
        sampler = dataclasses.replace(sampler, replicas=0)
    return dataclasses.replace(settings, mesh=MeshSettings(), sampler=sampler)


def _self_contained(settings: Settings) -> Settings:
    """Reads the file of prompts and makes every path absolute, so that a run opens anywhere."""
    replace = dataclasses.replace
    prompts, warm_start = with_file_read(settings.prompts), settings.warm_start
    if warm_start.source != SCRIPTED:
        warm_start = replace(warm_start, source=str(storage.resolve(warm_start.source)))
    games = {label: _game_self_contained(each) for label, each in mixture.split(settings).items()}
    return replace(
        mixture.join(games),
        model=sources.with_absolute_path(settings.model),
        prompts=replace(prompts, builder=paths.absolute_import_path(prompts.builder)),
        warm_start=warm_start,
        credit=replace(
            settings.credit, function=paths.absolute_import_path(settings.credit.function)
        ),
        loss=replace(settings.loss, name=paths.absolute_import_path(settings.loss.name)),
    )


def _game_self_contained(settings: Settings) -> Settings:
    replace, game = dataclasses.replace, settings.game
    files = {
        name: str(paths.local(value).resolve())
        for name, value in game.options.items()
        if game.name in BUILT_IN and name in PATH_OPTIONS and value and isinstance(value, str)
    }
    population, evaluation = settings.population, settings.eval
    return replace(
        settings,
        game=replace(
            game, name=paths.absolute_import_path(game.name), options=game.options | files
        ),
        population=replace(population, opponents=pool.with_absolute_paths(population.opponents)),
        eval=replace(evaluation, opponents=pool.with_absolute_paths(evaluation.opponents)),
    )
