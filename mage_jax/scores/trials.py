"""The fixed matchups on which an agent is scored, and those of its memory control."""

import collections
import dataclasses
import itertools
import json
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.games.protocol import Game, has_tasks
from mage_jax.population.matchmaking import count_deals, dealt, draw_switches, episode_starts
from mage_jax.population.pool import Pool, draw_lineups
from mage_jax.rollout.contestants import (
    Contestant,
    LanguageModel,
    Lineup,
    lineup_name,
    parse_player,
)
from mage_jax.rollout.records import Matchup, MemoryState, MetaEpisode

Play = Callable[[Sequence[Matchup]], list[MetaEpisode]]
Mix = Mapping[Lineup | None, float]  # Weights of `Trial.lineup`, which sum to 1.


@dataclasses.dataclass(frozen=True)
class Trial:
    """A matchup, whose `group` is its task. The weights of a lineup's trials sum to 1.

    Attributes:
      lineup: The opponents, or None among the trials whose opponents are drawn for each task.
      exact: Whether this lineup's trials enumerate every possible meta-episode.
      origin: In a sampled memory control, the index of the trial that this one is paired with.
    """

    matchup: Matchup
    lineup: Lineup | None
    weight: float
    exact: bool
    origin: int | None = None


def make_trials(
    settings: Settings, game: Game, agent: Contestant, others: Lineup | Pool, deterministic: bool
) -> list[Trial]:
    """Every sequence of deals, if the players are `deterministic` and there are at most
    `eval.tasks` of them; else up to that many held-out tasks, the same for every run and
    opponent. `others` fill the other seats, or are a pool to draw them from."""
    tasks, episodes = settings.eval.tasks, settings.eval.episodes or settings.rollout.episodes
    draws = count_deals(episodes, settings)
    lineup = others if isinstance(others, tuple) else None
    enumerable = deterministic and lineup is not None and not has_tasks(game)
    exact = bool(enumerable and game.deals and game.deals**draws <= tasks)
    if exact:
        sequences = itertools.product(range(game.deals or 0), repeat=draws)
        starts = [dealt(deals, episodes, settings) for deals in sequences]
    else:
        tasks = min(tasks, game.held_out_tasks or tasks)  # A repeat would pass for new evidence.
        starts = [episode_starts(seeds.derive("task", n), episodes, settings) for n in range(tasks)]
        if not game.deals and not has_tasks(game):
            # Consecutive seeds go through a list of tasks without repeating one.
            starts = [
                tuple(n if start == each[0] else start for start in each)
                for n, each in enumerate(starts)
            ]
    if isinstance(others, tuple):
        lineups = [others] * len(starts)
    else:
        lineups = draw_lineups(others, game.seats, len(starts), seeds.derive("lineups"))
    player = parse_player(settings.rollout.player) if isinstance(agent, LanguageModel) else None
    trials = []
    for (number, deals), seat in itertools.product(enumerate(starts), range(game.seats)):
        seed = seeds.derive("evaluation", number, lineup_name(lineups[number]), seat)
        matchup = Matchup(
            group=number,
            opponents=lineups[number],
            seat=seat,
            starts=deals,
            group_seed=seed,
            member_seed=seeds.derive(seed),
            held_out=True,
            agent=agent,
            player=player,
            task=number if game.held_out_tasks else seeds.derive("lasting task", number),
            switches=draw_switches(number, episodes, settings, others, game.seats),
        )
        trials.append(Trial(matchup, lineup, 1 / (len(starts) * game.seats), exact))
    return trials


def control_trials(
    trials: Sequence[Trial],
    played: Sequence[MetaEpisode],
    mix: Mix,
    adaptive: Collection[Contestant],
    game: Game,
    most: int,
) -> list[Trial]:
    """Single episodes, each played with the memory of an unrelated meta-episode.

    That memory comes from the same seat, against opponents drawn from `mix` and on other deals.
    The task stays, and `adaptive` opponents keep their own memory. Where all was enumerated, and
    `most` trials for each lineup and seat are enough, every memory meets every deal and the control
    is exact too. A language model as an opponent has no control: it would start without its own
    memory, and what that had cost the agent would pass for a loss from adapting.
    """
    donors = _Donors(trials, played, mix)
    by_lineup = collections.defaultdict(list)
    for index, trial in enumerate(trials):
        if not any(isinstance(each, LanguageModel) for each in trial.matchup.all_opponents):
            by_lineup[trial.lineup].append(index)

    exact: list[Trial] = []
    sampled: list[Trial] = []
    for indices in by_lineup.values():
        first = trials[indices[0]]
        adapts = any(each in adaptive for i in indices for each in trials[i].matchup.all_opponents)
        situations = len(indices) // game.seats if adapts else game.deals or 0
        if (
            not (first.exact and donors.exact)
            or len(donors.memories) * situations > most * game.seats
        ):
            sampled += (
                Trial(_with_memory(played[i], memory, adapts), first.lineup, first.weight, False, i)
                for i in indices
                for memory in donors.draw(trials[i])
                if memory.episode <= len(played[i].outcomes)  # Groups of rows differ in length.
            )
        elif adapts:
            exact += (
                Trial(
                    _with_memory(played[i], memory, True), first.lineup, weight / situations, True
                )
                for i in indices
                for memory, weight in donors.memories
                if memory.seat == trials[i].matchup.seat
            )
        else:
            exact += _on_every_deal(first, donors.memories, situations)
    return exact + sampled


class _Borrowed(NamedTuple):
    """The state of memory with which a donor began an `episode`, in its `seat`."""

    seat: int
    episode: int
    state: MemoryState


def _memories_of(meta: MetaEpisode) -> list[_Borrowed]:
    return [_Borrowed(meta.matchup.seat, *each) for each in meta.memories.items()]


class _Donors:
    """The meta-episodes whose memories the control borrows.

    Attributes:
      exact: Whether their memories are all that there can be.
      memories: If so, each distinct one that an episode after the first began with, and its weight.
    """

    def __init__(self, trials: Sequence[Trial], played: Sequence[MetaEpisode], mix: Mix) -> None:
        self._by_seat: dict[int, list[tuple[MetaEpisode, Trial]]] = collections.defaultdict(list)
        for trial, meta in zip(trials, played, strict=True):
            if trial.lineup in mix:
                self._by_seat[trial.matchup.seat].append((meta, trial))
        self._bounds: dict[int, list[float]] = {}
        self._rng = random.Random(0)
        self.exact = all(trial.exact for each in self._by_seat.values() for _, trial in each)
        distinct: dict[str, tuple[_Borrowed, float]] = {}
        for seat, donors in self._by_seat.items():
            weights = [trial.weight * mix[trial.lineup] for _, trial in donors]
            self._bounds[seat] = list(itertools.accumulate(weights))
            for (meta, _), weight in zip(donors, weights, strict=True) if self.exact else ():
                for memory in _memories_of(meta):
                    key = json.dumps(memory)
                    distinct[key] = memory, weight + distinct.get(key, (memory, 0.0))[1]
        self.memories = list(distinct.values())

    def draw(self, trial: Trial) -> list[_Borrowed]:
        """The memories with which one donor for `trial` started its later episodes."""
        own = trial.matchup
        while True:
            ((donor, source),) = self._rng.choices(
                self._by_seat[own.seat], cum_weights=self._bounds[own.seat]
            )
            # Independent draws among a few enumerated deals may coincide; sampled tasks may not.
            if trial.exact or source.exact or donor.matchup.group != own.group:
                return _memories_of(donor)


def _on_every_deal(
    example: Trial, memories: Iterable[tuple[_Borrowed, float]], deals: int
) -> Iterator[Trial]:
    for (memory, weight), deal in itertools.product(memories, range(deals)):
        matchup = dataclasses.replace(
            example.matchup,
            group=deal,
            seat=memory.seat,
            starts=(deal,),
            memory=memory.state,
            elapsed=memory.episode - 1,
        )
        yield Trial(matchup, example.lineup, weight / deals, True)


def _with_memory(meta: MetaEpisode, memory: _Borrowed, replay: bool) -> Matchup:
    """The episode of `meta` that `memory` was for, with that in the agent's head.

    To `replay` the earlier ones brings the opponents to where they were.
    """
    turns = meta.turns_by_episode() if replay else {}
    replayed = tuple(
        tuple(turn.action for turn in turns[number] if turn.kind == "play")
        for number in range(1, memory.episode if replay else 0)
    )
    elapsed = memory.episode - 1 - len(replayed)
    return dataclasses.replace(
        meta.matchup,
        starts=meta.matchup.starts[elapsed : memory.episode],
        elapsed=elapsed,
        memory=memory.state,
        replayed=replayed,
    )
