"""The fixed matchups on which an agent is scored, and those of its memory control."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.games.protocol import Game, has_tasks
from mage_jax.population.matchmaking import episode_starts
from mage_jax.population.pool import Pool, draw_lineups
from mage_jax.rollout.contestants import Contestant, LanguageModel, Lineup, lineup_name
from mage_jax.rollout.records import Matchup, MemoryState, MetaEpisode, reported_episodes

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
    rollout, tasks = settings.rollout, settings.eval.tasks
    episodes = settings.eval.episodes or rollout.episodes
    draws = episodes if rollout.redeal else 1
    lineup = others if isinstance(others, tuple) else None
    enumerable = deterministic and lineup is not None and not has_tasks(game)
    exact = bool(enumerable and game.deals and game.deals**draws <= tasks)
    if exact:
        sequences = itertools.product(range(game.deals or 0), repeat=draws)
        starts = [deals * (episodes // draws) for deals in sequences]
    else:
        tasks = min(tasks, game.held_out_tasks or tasks)  # A repeat would pass for new evidence.
        starts = [episode_starts(seeds.derive("task", n), episodes, rollout) for n in range(tasks)]
        if not game.deals and not has_tasks(game):
            # Consecutive seeds go through a list of tasks without repeating one.
            starts = [
                (n, *each[1:]) if rollout.redeal else (n,) * episodes
                for n, each in enumerate(starts)
            ]
    if isinstance(others, tuple):
        lineups = [others] * len(starts)
    else:
        lineups = draw_lineups(others, game.seats, len(starts), seeds.derive("lineups"))
    trials = []
    for (number, deals), seat in itertools.product(enumerate(starts), range(game.seats)):
        seed = seeds.derive("evaluation", number, lineup_name(lineups[number]), seat)
        task = number if game.held_out_tasks else seeds.derive("lasting task", number)
        matchup = Matchup(
            number, lineups[number], seat, deals, seed, seeds.derive(seed), True, agent, task=task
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
        if not any(isinstance(each, LanguageModel) for each in trial.matchup.opponents):
            by_lineup[trial.lineup].append(index)

    exact: list[Trial] = []
    sampled: list[Trial] = []
    for indices in by_lineup.values():
        first = trials[indices[0]]
        adapts = any(each in adaptive for i in indices for each in trials[i].matchup.opponents)
        situations = len(indices) // game.seats if adapts else game.deals or 0
        if (
            not (first.exact and donors.exact)
            or len(donors.memories) * situations > most * game.seats
        ):
            sampled += (
                Trial(_with_memory(played[i], memory, adapts), first.lineup, first.weight, False, i)
                for i in indices
                for memory in donors.draw(trials[i])
            )
        elif adapts:
            exact += (
                Trial(
                    _with_memory(played[i], memory, True), first.lineup, weight / situations, True
                )
                for i in indices
                for (seat, memory), weight in donors.memories.items()
                if seat == trials[i].matchup.seat
            )
        else:
            exact += _on_every_deal(first, donors.memories, situations)
    return exact + sampled


class _Donors:
    """The meta-episodes whose memories the control borrows.

    Attributes:
      memories: The weight of each seat and memory that an episode after the first started with.
      exact: Whether those are all the memories that there can be.
    """

    def __init__(self, trials: Sequence[Trial], played: Sequence[MetaEpisode], mix: Mix) -> None:
        self._by_seat: dict[int, list[tuple[MetaEpisode, Trial]]] = collections.defaultdict(list)
        for trial, meta in zip(trials, played, strict=True):
            if trial.lineup in mix:
                self._by_seat[trial.matchup.seat].append((meta, trial))
        self._counts = [
            number - 1 for number in reported_episodes(len(trials[0].matchup.starts))[1:]
        ]
        self._bounds: dict[int, list[float]] = {}
        self._rng = random.Random(0)
        self.exact = all(trial.exact for each in self._by_seat.values() for _, trial in each)
        self.memories: dict[tuple[int, MemoryState], float] = collections.defaultdict(float)
        for seat, donors in self._by_seat.items():
            weights = [trial.weight * mix[trial.lineup] for _, trial in donors]
            self._bounds[seat] = list(itertools.accumulate(weights))
            for count in self._counts:
                for (meta, _), weight in zip(donors, weights, strict=True):
                    self.memories[seat, meta.memory[:count]] += weight

    def draw(self, trial: Trial) -> list[MemoryState]:
        """The memories with which one donor for `trial` started its later episodes."""
        own = trial.matchup
        while True:
            ((donor, source),) = self._rng.choices(
                self._by_seat[own.seat], cum_weights=self._bounds[own.seat]
            )
            # Independent draws among a few enumerated deals may coincide; sampled tasks may not.
            if trial.exact or source.exact or donor.matchup.group != own.group:
                return [donor.memory[:count] for count in self._counts]


def _on_every_deal(
    example: Trial, memories: Mapping[tuple[int, MemoryState], float], deals: int
) -> Iterator[Trial]:
    for ((seat, memory), weight), deal in itertools.product(memories.items(), range(deals)):
        matchup = dataclasses.replace(
            example.matchup, group=deal, seat=seat, starts=(deal,), memory=memory
        )
        yield Trial(matchup, example.lineup, weight / deals, True)


def _with_memory(meta: MetaEpisode, memory: MemoryState, replay: bool) -> Matchup:
    """The episode of `meta` that follows so many as `memory` holds, with that in the agent's head.

    To `replay` the earlier ones brings the opponents to where they were.
    """
    count, turns = len(memory), meta.turns_by_episode() if replay else {}
    replayed = tuple(
        tuple(turn.action for turn in turns[number] if turn.kind == "play")
        for number in range(1, count + 1 if replay else 0)
    )
    starts = meta.matchup.starts[count - len(replayed) : count + 1]
    return dataclasses.replace(meta.matchup, starts=starts, memory=memory, replayed=replayed)
