"""A round robin of the agent, its snapshots and its fixed opponents."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from rich import box
from rich.console import Group
from rich.markup import escape
from rich.table import Table

from mage_jax.errors import UserError
from mage_jax.evaluation.trials import make_trials
from mage_jax.games.loading import load_opponent
from mage_jax.games.protocol import View
from mage_jax.models.decoder import Variables
from mage_jax.population.pool import fixed_part, parse_pool
from mage_jax.population.ratings import rate
from mage_jax.rollout.contestants import AGENT, MIRROR, Contestant, Script, Snapshot
from mage_jax.rollout.prompts import encode_prompt
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.session.opening import Session, open_session
from mage_jax.session.runner import RolloutRunner
from mage_jax.tokens.requests import Choice, Request


@dataclasses.dataclass(frozen=True)
class Standing:
    """`rating` is the mean score against all members, and `interval` its 95% interval.

    Attributes:
      exploitability: What a best response wins in the first episode, where that is known exactly.
    """

    name: str
    rating: float
    interval: tuple[float, float]
    exploitability: float | None


@dataclasses.dataclass(frozen=True)
class League:
    """`cross_play[i][j]` is what member i scores against j, over both seats and all episodes."""

    members: tuple[Standing, ...]
    cross_play: list[list[float]]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __rich__(self) -> Group:
        standings = Table("", "Member", box=box.SIMPLE_HEAD)
        for heading in ("rating", "95% interval", "exploitability"):
            standings.add_column(heading, justify="right")
        width = max(len(f"{score:+.2f}") for row in self.cross_play for score in row)
        cross = ["   " + " ".join(f"{n:>{width}}" for n in range(1, len(self.members) + 1))]
        for number, (member, row) in enumerate(zip(self.members, self.cross_play, strict=True), 1):
            standings.add_row(
                str(number),
                escape(member.name),
                f"{member.rating:+.3f}",
                "{:+.3f} to {:+.3f}".format(*member.interval),
                "–" if member.exploitability is None else f"{member.exploitability:.3f}",
            )
            cross.append(f"{number:>2} " + " ".join(f"{score:>+{width}.2f}" for score in row))
        return Group(standings, "[bold]Score of the row against the column", *cross)


def play_league(workdir: str | os.PathLike, config: ConfigDict | None, tasks: int) -> League:
    """Every pair plays `tasks` meta-episodes in each seat, at temperature 1."""
    if tasks < 2:
        raise UserError("--tasks must be at least 2.")
    session = open_session(config, workdir)
    settings = session.settings
    settings = dataclasses.replace(
        settings,
        eval=dataclasses.replace(settings.eval, tasks=tasks),
        # Stopping at a success would favour whichever member is counted as the agent.
        rollout=dataclasses.replace(settings.rollout, stop_on_success=False),
    )
    session = dataclasses.replace(session, settings=settings)
    if (game := session.game).seats != 2:
        raise UserError(f"A league needs two seats, and '{settings.game.name}' has one.")

    trained, population = session.read_trained()
    fixed = [
        each for each in fixed_part(parse_pool(settings.population.opponents)) if each != MIRROR
    ]
    members = [AGENT, *map(Snapshot, reversed(population.steps)), *fixed]
    policies = session.policies
    scores = np.zeros((tasks, len(members), len(members)))
    with session.runner() as runner:
        exploitabilities = [
            _exploitability(session, runner, each, policies.load([each], trained))
            for each in members
        ]
        for (i, one), (j, other) in itertools.combinations(enumerate(members), 2):
            matchups = [trial.matchup for trial in make_trials(settings, game, one, other, False)]
            for meta in runner.play(
                matchups, policies.load([one, other], trained), SamplingOptions(1.0)
            ):
                mean = np.mean([outcome.score for outcome in meta.outcomes])
                scores[meta.matchup.group, i, j] += mean / game.seats
    scores -= scores.transpose(0, 2, 1).copy()
    ratings, margins = (part.tolist() for part in rate(scores))
    standings = (
        Standing(member.name, rating, (rating - margin, rating + margin), exploitability)
        for member, rating, margin, exploitability in zip(
            members, ratings, margins, exploitabilities, strict=True
        )
    )
    return League(tuple(standings), scores.mean(axis=0).tolist())


def _exploitability(
    session: Session, runner: RolloutRunner, member: Contestant, policies: Mapping[str, Variables]
) -> float | None:
    game, rollout, codec = session.game, session.settings.rollout, session.codec
    if isinstance(member, Script):
        return game.exploitability(load_opponent(game, member.name))
    if not rollout.constrained:  # The chance of an action in free text has no closed form.
        return None

    def probabilities(views: Sequence[View]) -> list[list[float]]:
        requests = []
        for view in views:
            prompt, _ = encode_prompt(session.prompter.play((), view), codec, rollout.prompt_tokens)
            options = tuple(map(session.replies.spell_action, view.actions))
            requests += [Request(prompt, member.name, 0, (Choice(options, o),)) for o in options]
        responses = iter(runner.sampler.serving(policies, SamplingOptions(1.0)).complete(requests))
        return [[math.exp(next(responses).logprob) for _ in view.actions] for view in views]

    return game.exploitability(probabilities)
