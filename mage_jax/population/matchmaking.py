"""Decides who plays whom, in which seat and on which deals, in a training step."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mage_jax import seeds
from mage_jax.config import mixture
from mage_jax.config.settings import Settings
from mage_jax.games.protocol import Game
from mage_jax.games.registry import LoadedGame
from mage_jax.population.pool import Pool, draw, draw_lineups, normalised, parse_pool
from mage_jax.rollout.contestants import Demonstrator, LanguageModel, Lineup, Script, parse_player
from mage_jax.rollout.records import Draws, Matchup, Stint


def count_deals(episodes: int, settings: Settings) -> int:
    """How many of so many `episodes` get a start of their own."""
    return math.ceil(episodes / _episodes_a_deal(episodes, settings))


def dealt(deals: Sequence[int], episodes: int, settings: Settings) -> tuple[int, ...]:
    """The game's seed for each episode, given as many `deals` as `count_deals` says."""
    repeats = _episodes_a_deal(episodes, settings)
    return tuple(deals[index // repeats] for index in range(episodes))


def _episodes_a_deal(episodes: int, settings: Settings) -> int:
    return 1 if settings.rollout.redeal else settings.population.switch_every or episodes


def episode_starts(seed: int, episodes: int, settings: Settings) -> tuple[int, ...]:
    """The game's seed for each episode of a meta-episode."""
    deals = [seeds.derive(seed, number) for number in range(count_deals(episodes, settings))]
    return dealt(deals, episodes, settings)


def draw_switches(
    seed: int, episodes: int, settings: Settings, others: Lineup | Pool, seats: int
) -> tuple[Stint, ...]:
    """The stints after the first. `others` keep the other seats, or are a pool to draw from."""
    every, stints = settings.population.switch_every, []
    for first in range(every, episodes, every) if every else ():
        own = seeds.derive(seed, "switch", first)
        lineup = others if isinstance(others, tuple) else draw_lineups(others, seats, 1, own)[0]
        stints.append(Stint(first, lineup, seeds.derive(own, "task")))
    return tuple(stints)


def demonstration_matchups(games: Mapping[str, LoadedGame], step: int) -> list[Matchup]:
    """The meta-episodes of a step of a scripted warm start, against the pools' scripts."""

    def ungrouped(settings: Settings) -> Settings:
        rollout = replace(settings.rollout, groups=settings.warm_start.batch, group_size=1)
        return replace(settings, seed=seeds.derive(settings.seed, "warm start"), rollout=rollout)

    def only_scripts(pool: Pool) -> Pool:
        scripts = {each: w for each, w in pool.items() if not isinstance(each, LanguageModel)}
        return normalised(scripts or {Script("random"): 1})

    games = {
        label: replace(each, settings=ungrouped(each.settings)) for label, each in games.items()
    }
    agent = Demonstrator(games[mixture.MAIN].settings.warm_start.notes)
    matchups = training_matchups(games, only_scripts, step)
    return [replace(each, agent=agent, player=None) for each in matchups]


def training_matchups(
    games: Mapping[str, LoadedGame], fill: Callable[[Pool], Pool], step: int, attempt: int = 0
) -> list[Matchup]:
    """The meta-episodes of a step, in (group, member) order. Each game gets its share of groups.

    Args:
      fill: Turns a game's pool, as the config gives it, into the one to draw from.
      attempt: Each has other seeds, and gives a group the same game, opponents and seat.
    """
    main = games[mixture.MAIN].settings
    shares = normalised({label: each.settings.game.weight for label, each in games.items()})
    drawn = draw(shares, main.rollout.groups, seeds.derive(main.seed, "games", step))
    matchups: list[Matchup] = []
    for label, groups in collections.Counter(drawn).items():
        settings, first = games[label].settings, drawn.index(label)
        settings = replace(
            settings,
            seed=mixture.seed_of(label, main.seed),
            rollout=replace(settings.rollout, groups=groups),
        )
        pool = fill(parse_pool(settings.population.opponents))
        game = games[label].game
        own = game_matchups(settings, pool, game.seats, step, attempt)
        if main.rollout.stratified:
            own = stratified(own, settings, game, step, attempt)
        matchups += (replace(each, game=label, group=first + each.group) for each in own)
    return matchups


def game_matchups(
    settings: Settings, pool: Pool, seats: int, step: int, attempt: int = 0
) -> list[Matchup]:
    """The meta-episodes of one game in a step. The agent's seat goes round from group to group."""
    rollout, seed = settings.rollout, seeds.derive(settings.seed, "step", step)
    by_group = draw_lineups(pool, seats, rollout.groups, seeds.derive(seed, "opponents"))
    matchups, player = [], parse_player(rollout.player)
    for group, lineup in enumerate(by_group):
        group_seed = seeds.derive(seed, group, attempt) if attempt else seeds.derive(seed, group)
        lineups = [lineup] * rollout.group_size
        if settings.population.mixed_groups:
            lineups = draw_lineups(pool, seats, rollout.group_size, seeds.derive(group_seed, "mix"))
        starts = episode_starts(group_seed, rollout.episodes, settings)
        switches = draw_switches(group_seed, rollout.episodes, settings, pool, seats)
        seat, task = (step + group) % seats, seeds.derive(group_seed, "task")
        for index, each in enumerate(lineups):
            member_seed = seeds.derive(group_seed, "member", index)
            seeded = (group, each, seat, starts, group_seed, member_seed)
            matchups.append(Matchup(*seeded, task=task, player=player, switches=switches))
    return matchups


@dataclass(frozen=True)
class _SpreadDraws(Draws):
    """The members of a group share a seed, and each adds its own `shift` to the uniform numbers."""

    shift: float

    def of_turn(self, episode: int, turn: int, place: int | str) -> seeds.Seed:
        """Going by `place` keeps the members in step, however long their episodes were."""
        return seeds.Shifted(seeds.derive(self.seed, episode, place), self.shift)


def stratified(
    matchups: Sequence[Matchup], settings: Settings, game: Game, step: int, attempt: int
) -> list[Matchup]:
    """One game's `matchups` of a step, with their draws and deals spread evenly.

    Fewer groups then give as good a gradient. Each opponent, seat and `attempt` goes through the
    deals in an order of its own. A game that does not count its deals keeps its starts.
    """
    rollout, size = settings.rollout, settings.rollout.group_size
    starts = {each.group: each.starts for each in matchups}
    if game.deals:
        by_opponent = collections.defaultdict(list)
        for first in matchups[::size]:
            by_opponent[first.opponents_name].append(first)
        draws = count_deals(rollout.episodes, settings)
        lap = step // game.seats  # In one lap, each group takes every seat.
        for name, groups in by_opponent.items():
            for number, first in enumerate(groups, lap * len(groups)):
                order = seeds.derive(settings.seed, "deals", name, first.seat, attempt)
                deals = _deals(number, game.deals, draws, order)
                starts[first.group] = dealt(deals, rollout.episodes, settings)
    return [
        replace(
            each,
            starts=starts[each.group],
            draws=_SpreadDraws(seeds.derive(each.group_seed, "agent"), shift=index % size / size),
        )
        for index, each in enumerate(matchups)
    ]


def _deals(number: int, deals: int, episodes: int, seed: int) -> tuple[int, ...]:
    """Entry `number` of an order that goes round all sequences of deals.

    Any deals^k neighbouring entries hold every sequence of the last k deals once. Each deal is a
    digit of `number`, turned by an amount that depends on the lower digits.
    """
    backwards = []
    for _ in range(episodes):
        number, digit = divmod(number, deals)
        backwards.append((seed + digit) % deals)
        seed = seeds.derive(seed, digit)
    return tuple(reversed(backwards))
