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

from mage_jax.config.mixture import MAIN
from mage_jax.errors import UserError
from mage_jax.games import episodes
from mage_jax.games.protocol import View
from mage_jax.games.registry import load_opponent
from mage_jax.models.decoder import Variables
from mage_jax.population.pool import fixed_part, parse_pool
from mage_jax.rollout.contestants import AGENT, MIRROR, Contestant, Endpoint, Script, Snapshot
from mage_jax.rollout.models import SampledModel
from mage_jax.rollout.prompts import Question
from mage_jax.scores.trials import make_trials
from mage_jax.session.runner import RolloutRunner
from mage_jax.session.session import Session, open_session
from mage_jax.tokens.requests import Choice, Request, SamplingOptions

_NORMAL_95 = 1.96


@dataclasses.dataclass(frozen=True)
class Standing:
    """`rating` is the mean score against all members, and `interval` its 95% interval.

    Attributes:
      interval: None if the game has only one held-out task.
      exploitability: What a best response wins in the first episode, where that is known exactly.
    """

    name: str
    rating: float
    interval: tuple[float, float] | None
    exploitability: float | None


@dataclasses.dataclass(frozen=True)
class League:
    """`cross_play[i][j]` is what member i scores with j in every other seat.

    It is the mean over seats and episodes.
    """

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
                "{:+.3f} to {:+.3f}".format(*member.interval) if member.interval else "–",
                "–" if member.exploitability is None else f"{member.exploitability:.3f}",
            )
            cross.append(f"{number:>2} " + " ".join(f"{score:>+{width}.2f}" for score in row))
        return Group(standings, "[bold]Score of the row against the column", *cross)


def play_league(workdir: str | os.PathLike, config: ConfigDict | None, tasks: int) -> League:
    """Every pair plays `tasks` meta-episodes in each seat, at temperature 1."""
    if tasks < 2:
        raise UserError("--tasks must be at least 2.")
    session = open_session(config, workdir)
    settings = session.games[MAIN].settings
    settings = dataclasses.replace(
        settings,
        eval=dataclasses.replace(settings.eval, tasks=tasks),
        # Stopping at a success would favour whichever member is counted as the agent.
        rollout=dataclasses.replace(settings.rollout, stop_on_success=False),
    )
    session = dataclasses.replace(session, settings=settings)
    if session.game.seats == 1:
        raise UserError(f"A league needs two seats or more, and '{settings.game.name}' has one.")

    trained, population = session.read_trained()
    fixed = [
        each for each in fixed_part(parse_pool(settings.population.opponents)) if each != MIRROR
    ]
    members = [AGENT, *map(Snapshot, reversed(population.steps)), *fixed]
    with session.runner() as runner:
        exploitabilities = [
            _exploitability(session, runner, each, session.policies.load([each], trained))
            for each in members
        ]
        scores = _cross_play(session, runner, members, trained)
    ratings, margins = rate(scores)
    standings = []
    for index, (member, rating) in enumerate(zip(members, ratings.tolist(), strict=True)):
        margin = None if margins is None else float(margins[index])
        interval = None if margin is None else (rating - margin, rating + margin)
        standings.append(Standing(member.name, rating, interval, exploitabilities[index]))
    return League(tuple(standings), scores.mean(axis=0).tolist())


def _cross_play(
    session: Session, runner: RolloutRunner, members: Sequence[Contestant], trained: Any
) -> np.ndarray:
    """For each task, what each member scores with each member in all the other seats.

    A member's games against itself are 0 on average in a zero-sum game. With two seats, a pair's
    games there also give the score of both.
    """
    settings, game = session.settings, session.game
    tasks = min(settings.eval.tasks, game.held_out_tasks or settings.eval.tasks)
    zero_sum = episodes.structure(game) == "zero_sum"
    mirrored = zero_sum and game.seats == 2
    scores = np.zeros((tasks, len(members), len(members)))
    for (i, one), (j, other) in itertools.product(enumerate(members), repeat=2):
        if (zero_sum and i == j) or (mirrored and i > j):
            continue
        trials = make_trials(settings, game, one, (other,) * (game.seats - 1), False)
        policies = session.policies.load([one, other], trained)
        for meta in runner.play([t.matchup for t in trials], policies, SamplingOptions(1.0)):
            mean = np.mean([outcome.score for outcome in meta.outcomes])
            scores[meta.matchup.group, i, j] += mean / game.seats
    return scores - scores.transpose(0, 2, 1) if mirrored else scores


def _exploitability(
    session: Session, runner: RolloutRunner, member: Contestant, policies: Mapping[str, Variables]
) -> float | None:
    game, prompter, codec = session.game, session.prompter, session.codec
    if isinstance(member, Script):
        return game.exploitability(load_opponent(game, member.name))
    if isinstance(member, Endpoint) or prompter.replies.is_free:  # Free text has no closed form.
        return None

    def probabilities(views: Sequence[View]) -> list[list[float]]:
        model = SampledModel(member.name, codec, prompter.limit)
        requests: list[Request] = []
        for view in views:
            conversation, _ = prompter.ask(Question("play", view), prompter.new_memory(), codec)
            request = model.request(conversation, prompter.replies.action(view.actions), 0)
            (choice,) = request.segments
            assert isinstance(choice, Choice)
            dictated = (Choice(choice.options, option) for option in choice.options)
            requests += (dataclasses.replace(request, segments=(each,)) for each in dictated)
        responses = iter(runner.sampler.serving(policies, SamplingOptions(1.0)).complete(requests))
        return [[math.exp(next(responses).logprob) for _ in view.actions] for view in views]

    return game.exploitability(probabilities)


def rate(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Each member's rating, and the half-width of its 95% interval, which needs two tasks.

    `scores[t, i, j]` is what i scored against j on task t, and the ratings are the row means. With
    two seats and zero sum, they are the r with mean 0 that best fit r_i − r_j to those scores
    (Massey's least squares). All pairs play the same tasks, so the interval comes from the spread
    between tasks.
    """
    by_task = scores.mean(axis=2)
    if len(scores) < 2:
        return by_task.mean(axis=0), None
    stderr = by_task.std(axis=0, ddof=1) / np.sqrt(len(scores))
    return by_task.mean(axis=0), _NORMAL_95 * stderr
