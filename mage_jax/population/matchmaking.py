"""Decides who plays whom, in which seat and on which deals, in a training step."""

import dataclasses

from mage_jax import seeds
from mage_jax.config.sections.rollout import RolloutSettings
from mage_jax.config.settings import Settings
from mage_jax.population.pool import Pool, draw_opponents, normalised, parse_pool
from mage_jax.rollout.contestants import Demonstrator, Model, Script
from mage_jax.rollout.records import Matchup


def episode_starts(seed: int, episodes: int, rollout: RolloutSettings) -> tuple[int, ...]:
    """The game's seed for each episode of a meta-episode."""
    if not rollout.redeal:
        return (seeds.derive(seed, 0),) * episodes
    return tuple(seeds.derive(seed, episode) for episode in range(episodes))


def demonstration_matchups(settings: Settings, seats: int, step: int) -> list[Matchup]:
    """The meta-episodes of a step of a scripted warm start, against the pool's scripts."""
    pool = parse_pool(settings.population.opponents)
    scripts = {each: weight for each, weight in pool.items() if not isinstance(each, Model)}
    ungrouped = dataclasses.replace(
        settings,
        seed=seeds.derive(settings.seed, "warm start"),
        rollout=dataclasses.replace(
            settings.rollout, groups=settings.warm_start.batch, group_size=1
        ),
    )
    matchups = training_matchups(
        ungrouped, normalised(scripts or {Script("random"): 1}), seats, step
    )
    agent = Demonstrator(settings.warm_start.notes)
    return [dataclasses.replace(matchup, agent=agent) for matchup in matchups]


def training_matchups(
    settings: Settings, pool: Pool, seats: int, step: int, attempt: int = 0
) -> list[Matchup]:
    """The meta-episodes of a step, in (group, member) order. Seats alternate between groups.

    Each `attempt` has other seeds, and gives a group the same opponent and seat.
    """
    rollout, seed = settings.rollout, seeds.derive(settings.seed, "step", step)
    by_group = draw_opponents(pool, rollout.groups, seeds.derive(seed, "opponents"))
    matchups = []
    for group, opponent in enumerate(by_group):
        group_seed = seeds.derive(seed, group, attempt) if attempt else seeds.derive(seed, group)
        opponents = [opponent] * rollout.group_size
        if settings.population.mixed_groups:
            opponents = draw_opponents(pool, rollout.group_size, seeds.derive(group_seed, "mix"))
        starts = episode_starts(group_seed, rollout.episodes, rollout)
        seat = (step + group) % seats
        matchups += [
            Matchup(
                group, each, seat, starts, group_seed, seeds.derive(group_seed, "member", index)
            )
            for index, each in enumerate(opponents)
        ]
    return matchups
