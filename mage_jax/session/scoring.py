"""Scores a session's agent through its runner, for `eval` and in the course of training."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from mage_jax.devices import hosts
from mage_jax.evaluation.results import Evaluation
from mage_jax.evaluation.scoring import score
from mage_jax.population.pool import evaluated_opponents, fixed_part, parse_pool
from mage_jax.rollout.contestants import AGENT, Contestant
from mage_jax.rollout.endpoints import ApiUsage
from mage_jax.rollout.records import Matchup, MetaEpisode
from mage_jax.session.opening import Session
from mage_jax.session.runner import RolloutRunner


def score_agent(
    session: Session,
    runner: RolloutRunner,
    trained: Any,
    agent: Contestant = AGENT,
    absent: Collection[Contestant] = (),
    record: Callable[[Sequence[MetaEpisode]], None] = lambda played: None,
) -> Evaluation:
    """Plays each game's fixed pool, and its held-out opponents that are not `absent`."""

    def score_game(label: str) -> Evaluation:
        game, settings = session.games[label].game, session.games[label].settings
        opponents = [each for each in evaluated_opponents(settings) if each not in absent]
        policies = session.policies.load([agent, *opponents], trained)

        def play(matchups: Sequence[Matchup]) -> list[MetaEpisode]:
            if label:
                matchups = [dataclasses.replace(each, game=label) for each in matchups]
            return runner.play(matchups, policies, session.eval_options)

        pool = fixed_part(parse_pool(settings.population.opponents))
        return score(play, settings, game, agent, pool, opponents, record)

    games = {label: score_game(label) for label in session.games}
    usage = api_usage(runner)
    return dataclasses.replace(games.pop(""), games=games, api_usage=usage if usage.calls else None)


def api_usage(runner: RolloutRunner) -> ApiUsage:
    """What all hosts have used of models behind an API since this was last called."""
    return sum(hosts.all_gather(runner.workers.endpoints.report_usage()), ApiUsage())
