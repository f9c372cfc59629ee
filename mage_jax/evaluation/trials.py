"""The fixed matchups on which an agent is scored, and those of its memory control."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Callable, Sequence

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.games.protocol import Game
from mage_jax.population.matchmaking import episode_starts
from mage_jax.population.pool import Pool
from mage_jax.rollout.contestants import Contestant, Model
from mage_jax.rollout.records import Matchup, Memory, MetaEpisode

Play = Callable[[Sequence[Matchup]], list[MetaEpisode]]


@dataclasses.dataclass(frozen=True)
class Trial:
    """A matchup, whose `group` is its task. The weights of an opponent's trials sum to 1.

    Attributes:
      exact: Whether this opponent's trials enumerate every possible meta-episode.
      origin: In a sampled memory control, the index of the trial that this one is paired with.
    """

    matchup: Matchup
    weight: float
    exact: bool
    origin: int | None = None


def make_trials(
    settings: Settings, game: Game, agent: Contestant, opponent: Contestant, deterministic: bool
) -> list[Trial]:
    """Every sequence of deals, if the players are `deterministic` and there are at most
    `eval.tasks` of them; else up to that many held-out tasks, the same for every run and
    opponent."""
    rollout, tasks = settings.rollout, settings.eval.tasks
    episodes = settings.eval.episodes or rollout.episodes
    draws = episodes if rollout.redeal else 1
    exact = bool(deterministic and game.deals and game.deals**draws <= tasks)
    if exact:
        sequences = itertools.product(range(game.deals or 0), repeat=draws)
        starts = [deals * (episodes // draws) for deals in sequences]
    else:
        tasks = min(tasks, game.held_out_tasks or tasks)  # A repeat would pass for new evidence.
        starts = [episode_starts(seeds.derive("task", n), episodes, rollout) for n in range(tasks)]
        if not game.deals:  # Consecutive seeds go through a list of tasks without repeating one.
            starts = [
                (n, *each[1:]) if rollout.redeal else (n,) * episodes
                for n, each in enumerate(starts)
            ]
    trials = []
    for (task, deals), seat in itertools.product(enumerate(starts), range(game.seats)):
        seed = seeds.derive("evaluation", task, opponent.name, seat)
        matchup = Matchup(task, opponent, seat, deals, seed, seeds.derive(seed), True, agent)
        trials.append(Trial(matchup, 1 / (len(starts) * game.seats), exact))
    return trials


def control_trials(
    trials: Sequence[Trial], played: Sequence[MetaEpisode], pool: Pool, game: Game, most: int
) -> list[Trial]:
    """Single episodes, each played with the memory of an unrelated meta-episode.

    That memory comes from the same seat, against an opponent drawn from `pool` and on other deals.
    Where all was enumerated, and `most` trials for each opponent and seat are enough, every memory
    meets every deal and the control is exact too. A model opponent has no control: it would start
    without its own memory, and what that had cost the agent would pass for a loss from adapting.
    """
    donors: dict[int, list[tuple[MetaEpisode, Trial]]] = collections.defaultdict(list)
    for trial, meta in zip(trials, played, strict=True):
        if trial.matchup.opponent in pool:
            donors[trial.matchup.seat].append((meta, trial))
    remembered = range(1, len(trials[0].matchup.starts))
    weights = {
        seat: [trial.weight * pool[trial.matchup.opponent] for _, trial in each]
        for seat, each in donors.items()
    }

    memories: dict[tuple[int, Memory], float] = collections.defaultdict(float)
    for seat, count in itertools.product(donors, remembered):
        for (meta, _), weight in zip(donors[seat], weights[seat], strict=True):
            memories[seat, meta.memory[:count]] += weight
    deals = game.deals or 0
    crossable = all(trial.exact for each in donors.values() for _, trial in each)
    crossable &= len(memories) * deals <= most * game.seats

    controls = []
    scripted = {
        i: trial for i, trial in enumerate(trials) if not isinstance(trial.matchup.opponent, Model)
    }
    examples = {t.matchup.opponent: t.matchup for t in scripted.values() if t.exact and crossable}
    for example, (seat, memory), deal in itertools.product(
        examples.values(), memories, range(deals)
    ):
        matchup = dataclasses.replace(example, group=deal, seat=seat, starts=(deal,), memory=memory)
        controls.append(Trial(matchup, memories[seat, memory] / deals, exact=True))

    bounds = {seat: list(itertools.accumulate(each)) for seat, each in weights.items()}
    rng = random.Random(0)
    for index, trial in scripted.items():
        own = trial.matchup
        if own.opponent in examples:
            continue
        while True:
            ((donor, source),) = rng.choices(donors[own.seat], cum_weights=bounds[own.seat])
            # Independent draws among a few enumerated deals may coincide; sampled tasks may not.
            if trial.exact or source.exact or donor.matchup.group != own.group:
                break
        for count in remembered:
            starts, memory = own.starts[count : count + 1], donor.memory[:count]
            matchup = dataclasses.replace(own, starts=starts, memory=memory)
            controls.append(Trial(matchup, trial.weight, exact=False, origin=index))
    return controls
