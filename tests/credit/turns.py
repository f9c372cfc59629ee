"""Meta-episodes written as their rewards."""

import dataclasses

from mage_jax.games.protocol import Outcome
from mage_jax.rollout.contestants import Script
from mage_jax.rollout.records import Matchup, MetaEpisode
from tests import toy


def step(episode, reward=0.0, **fields):
    return dataclasses.replace(toy.turn((2,), (3,)), episode=episode, reward=reward, **fields)


def reflection(episode, **fields):
    return step(episode, kind="reflect", **fields)


def meta_episode(*turns, group=0, opponent="anyone"):
    episodes = range(1, max((turn.episode for turn in turns), default=0) + 1)
    outcomes = tuple(Outcome(sum(t.reward for t in turns if t.episode == n)) for n in episodes)
    return MetaEpisode(Matchup(group, (Script(opponent),), 0, (), 0, 0), turns, outcomes)
