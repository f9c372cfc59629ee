"""Scores a session's agent through its runner, for `eval` and in the course of training."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from mage_jax.evaluation.results import Evaluation
from mage_jax.evaluation.scoring import score
from mage_jax.population.pool import evaluated_opponents, fixed_part, parse_pool
from mage_jax.rollout.contestants import AGENT, Contestant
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
    """Plays the fixed part of the pool, and the held-out opponents that are not `absent`."""
    settings = session.settings
    opponents = [each for each in evaluated_opponents(settings) if each not in absent]
    policies = session.policies.load([agent, *opponents], trained)

    def play(matchups: Sequence[Matchup]) -> list[MetaEpisode]:
        return runner.play(matchups, policies, session.eval_options)

    pool = fixed_part(parse_pool(settings.population.opponents))
    return score(play, settings, session.game, agent, pool, opponents, record)
