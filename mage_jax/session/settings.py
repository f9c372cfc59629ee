"""Settles which settings a command runs with, and checks them against their games and model."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping

from ml_collections import ConfigDict

from mage_jax import paths
from mage_jax.config import mixture
from mage_jax.config.inputs import with_file_read
from mage_jax.config.settings import SCRIPTED, MeshSettings, Settings
from mage_jax.config.validation import freeze
from mage_jax.errors import UserError
from mage_jax.games.checks import quick_check
from mage_jax.games.protocol import Game
from mage_jax.games.registry import (
    ADAPTERS,
    BUILT_IN,
    PATH_OPTIONS,
    LoadedGame,
    load_game,
    load_opponent,
)
from mage_jax.models.spec import ModelSpec
from mage_jax.population import pool
from mage_jax.population.pool import named_opponents, parse_pool
from mage_jax.rollout.contestants import SNAPSHOTS, Contestant, Endpoint, Script, Snapshot
from mage_jax.rollout.endpoints import check_endpoint
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.rehearsal import check_budgets, rehearse
from mage_jax.rollout.replies import reply_format
from mage_jax.session import sources
from mage_jax.tokens.codec import Codec
from mage_jax.user_code import import_function, printing_to_stderr
from mage_jax.workdir import storage
from mage_jax.workdir.layout import Workdir

_REHEARSED_EPISODES = 8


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


def load_games(settings: Settings) -> dict[str, LoadedGame]:
    """The run's games by label. Raises `UserError` unless they are sound and suit the config."""
    _check_schedules(settings)
    if settings.credit.function:
        import_function(settings.credit.function, "credit.function")
    parts, games = mixture.split(settings), {}
    if not any(each.game.weight for each in parts.values()):
        raise UserError("Every game has the weight 0, so there is none to train on.")
    for label, own in parts.items():
        with mixture.blaming(label):
            games[label] = LoadedGame(_load_checked(own), own)
    return games


def _load_checked(settings: Settings) -> Game:
    name, replies = settings.game.name, reply_format(settings.rollout)
    game = load_game(name, settings.game.options)
    if name in ADAPTERS or name not in BUILT_IN:
        has_endpoint = any(isinstance(each, Endpoint) for each in named_opponents(settings))
        with printing_to_stderr():
            quick_check(game, can_stall=has_endpoint or replies.is_free)
    _check_opponents(settings, game)
    return game


def check_lengths(
    settings: Settings, games: Mapping[str, LoadedGame], spec: ModelSpec, codec: Codec
) -> None:
    """Raises `UserError` unless the games' prompts, the tokenizer and the model fit each other."""
    rollout = settings.rollout
    for each in games.values():
        prompter = Prompter(each.game, rollout, settings.prompts)
        check_budgets(rehearse(each.game, prompter, _REHEARSED_EPISODES), prompter, codec)
    architecture, length = spec.architecture, rollout.sequence_tokens
    if codec.size > architecture.vocabulary:
        raise UserError(
            f"The tokenizer has {codec.size} tokens, but the model only {architecture.vocabulary}."
        )
    if length > architecture.max_positions:
        raise UserError(
            f"rollout.prompt_tokens and rollout.response_tokens come to {length}, but the model"
            f" reads at most {architecture.max_positions} tokens."
        )
    if 0 < settings.learner.row_tokens < length:
        raise UserError(
            f"learner.row_tokens is {settings.learner.row_tokens}, but one prompt and response can"
            f" take {length}. Raise it, or set it to 0."
        )


def check_scripts(game: Game, contestants: Iterable[Contestant]) -> None:
    """Raises `UserError` if the game does not know a script, or an endpoint has no address."""
    for contestant in contestants:
        if isinstance(contestant, Script):
            load_opponent(game, contestant.name)
        elif isinstance(contestant, Endpoint):
            check_endpoint()


def _check_schedules(settings: Settings) -> None:
    shares = (settings.optimizer.final_rate_share, settings.loss.final_entropy_share)
    if settings.optimizer.schedule == "cosine" and not settings.optimizer.decay_steps:
        raise UserError("optimizer.schedule=cosine needs optimizer.decay_steps.")
    if shares != (1, 1) and not settings.optimizer.decay_steps:
        raise UserError(
            "optimizer.final_rate_share and loss.final_entropy_share need optimizer.decay_steps."
        )


def _check_opponents(settings: Settings, game: Game) -> None:
    name, training, held_out = (
        settings.game.name,
        settings.population.opponents,
        settings.eval.opponents,
    )
    if game.seats > 1 and not training:
        seats = "two" if game.seats == 2 else game.seats
        raise UserError(
            f"'{name}' has {seats} seats: set population.opponents, for one to 'random'."
        )
    if game.seats == 1 and (training or held_out):
        raise UserError(
            f"'{name}' has no opponent: set population.opponents and eval.opponents to nothing."
        )
    check_scripts(game, [*parse_pool(training), *parse_pool(held_out)])
    if SNAPSHOTS in parse_pool(training) and not settings.population.snapshot_every:
        raise UserError("To play against 'snapshots', set population.snapshot_every.")
    if any(isinstance(each, Snapshot) for each in parse_pool(training)):
        raise UserError(
            "population.opponents takes 'snapshots', not a single one, which may leave."
        )
    if SNAPSHOTS in parse_pool(held_out):
        raise UserError(
            "eval.opponents takes a single 'snapshot:STEP'; see also 'mage-jax league'."
        )
