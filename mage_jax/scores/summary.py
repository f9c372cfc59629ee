"""Plays an agent's trials and sums them up by opponent, episode and seat."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mage_jax.config.settings import Settings
from mage_jax.games.episodes import structure
from mage_jax.games.protocol import AdaptiveOpponent, Game, Outcome
from mage_jax.games.registry import load_opponent
from mage_jax.population.pool import Pool, other_player
from mage_jax.rollout.contestants import (
    AGENT,
    FROZEN,
    NOBODY,
    Contestant,
    LanguageModel,
    Lineup,
    Model,
    Script,
)
from mage_jax.rollout.memory import load_design
from mage_jax.rollout.records import MetaEpisode, OpponentTurn, Turn, reported_episodes
from mage_jax.scores.results import WHOLE_POOL, EpisodeScore, Evaluation, Pairing, ScoreRow, Total
from mage_jax.scores.trials import Mix, Play, Trial, control_trials, make_trials

_MOST_LINEUPS = 16  # With three seats or more; beyond that, each task draws its own.
_PAIRED: Mapping[str, Any] = {"trained": AGENT, "starting": FROZEN}


class Sample(NamedTuple):
    """`task` names the deals that it shares with other samples; None if they were enumerated."""

    value: float
    weight: float
    task: int | None


def mean(samples: Sequence[Sample]) -> float | None:
    if not samples:
        return None
    return math.fsum(s.weight * s.value for s in samples) / math.fsum(s.weight for s in samples)


def standard_error(samples: Sequence[Sample]) -> float | None:
    """The cluster-robust estimate, with one cluster for each task. None for a single task."""
    drawn = [sample for sample in samples if sample.task is not None]
    centre = mean(drawn)
    if centre is None:
        return 0.0 if samples else None
    residuals: dict[int | None, float] = collections.defaultdict(float)
    for sample in drawn:
        residuals[sample.task] += sample.weight * (sample.value - centre)
    tasks = len(residuals)
    if tasks == 1:
        return None
    variance = math.fsum(residual**2 for residual in residuals.values()) * tasks / (tasks - 1)
    return math.sqrt(variance) / math.fsum(sample.weight for sample in samples)


class _Result(NamedTuple):
    """A trial that has been played, weighted for the row that it is part of."""

    trial: Trial
    outcomes: Sequence[Outcome]
    turns: Mapping[int, Sequence[Turn]]  # By episode.
    opponent_turns: Mapping[int, Sequence[OpponentTurn]]
    first_success: float  # Its episode, or infinity.
    weight: float
    paired: Sequence[Outcome] = ()  # For a sampled control, the outcomes with the right memory.

    def sample(self, value: float) -> Sample:
        return Sample(value, self.weight, None if self.trial.exact else self.trial.matchup.group)


def score(
    play: Play,
    settings: Settings,
    game: Game,
    agent: Contestant,
    pool: Pool,
    held_out: Sequence[Contestant],
    record: Callable[[Sequence[MetaEpisode]], None] = lambda played: None,
    crossed: bool = False,
) -> Evaluation:
    """Scores `agent` against the weighted `pool` and each of `held_out`, with its memory control.

    The row of one opponent is for a table at which it has every other seat.

    Args:
      play: Plays matchups, with the weights of all these contestants loaded.
      record: Is given the meta-episodes that were scored, without those of the control.
      crossed: Whether to score each of the trained and the starting model on each one's notes.
    """
    opponents = [each for each in dict.fromkeys([*pool, *held_out]) if each != NOBODY]
    named = (each for each in [agent, *opponents] if isinstance(each, Script))
    scripts = {each: load_opponent(game, each.name) for each in named}

    def deterministic(player: Contestant) -> bool:
        if isinstance(player, Script):
            return scripts[player].deterministic
        return player == NOBODY or (isinstance(player, Model) and settings.eval.temperature == 0)

    rollout, episodes = settings.rollout, settings.eval.episodes or settings.rollout.episodes
    switching = 0 < settings.population.switch_every < episodes
    mixes: dict[str, Mix] = {WHOLE_POOL: {None: 1.0} if switching else _lineups(pool, game.seats)}
    mixes |= {each.name: {(each,) * (game.seats - 1): 1.0} for each in opponents}
    # The memory control of enumerated trials needs enumerated memories to be exact.
    actors = other_player(settings) if isinstance(agent, LanguageModel) else []
    enumerable = all(map(deterministic, [agent, *actors, *pool]))
    trials = []
    for lineup in dict.fromkeys(itertools.chain.from_iterable(mixes.values())):
        exact = enumerable and all(map(deterministic, lineup or ()))
        trials += make_trials(settings, game, agent, pool if lineup is None else lineup, exact)
    played = play([trial.matchup for trial in trials])
    record(played)
    controls = []
    if _has_control(settings, game, agent):
        adaptive = {each for each in scripts if isinstance(scripts[each], AdaptiveOpponent)}
        most = settings.eval.tasks
        controls = control_trials(trials, played, mixes[WHOLE_POOL], adaptive, game, most)
    own = _by_lineup(trials, played, played)
    borrowed = _by_lineup(controls, play([trial.matchup for trial in controls]), played)
    contest = structure(game) == "zero_sum"

    def rows_for(seat: int | None) -> tuple[ScoreRow, ...]:
        rows = []
        for name, mix in mixes.items():
            results = _select(own, mix, seat)
            met = (each for result in results for each in result.trial.matchup.all_opponents)
            control = collections.defaultdict(list)
            for each in _select(borrowed, mix, seat) if _all_scripted(met) else ():
                control[each.trial.matchup.first_episode].append(each)
            whole = name == WHOLE_POOL and seat is None
            numbers = range(1, episodes + 1) if whole else reported_episodes(episodes)
            rows += [_row(name, n, seat, results, control[n], contest) for n in numbers]
        return tuple(rows)

    yardsticks = None
    if not (rollout.stop_on_success or switching) and _all_scripted(pool):
        weighted = [(scripts[each], w) for each, w in pool.items() if isinstance(each, Script)]
        yardsticks = game.yardsticks(weighted, episodes, rollout.redeal)
    seat_rows = sum(map(rows_for, range(game.seats)), ()) if game.seats > 1 else ()
    totals = tuple(_total(name, _select(own, mix, None)) for name, mix in mixes.items())
    pooled = _select(own, mixes[WHOLE_POOL], None)
    return Evaluation(
        rows=rows_for(None),
        seat_rows=seat_rows,
        yardsticks=yardsticks,
        totals=totals,
        since_switch=_since_switch(pooled, settings.population.switch_every) if switching else (),
        crossed=_crossed(play, pooled) if crossed else (),
        metrics=_own_metrics(trials, played, mixes[WHOLE_POOL]),
    )


def _own_metrics(
    trials: Sequence[Trial], played: Sequence[MetaEpisode], mix: Mix
) -> dict[str, float | None]:
    samples = collections.defaultdict(list)
    for trial, meta in zip(trials, played, strict=True):
        for name, value in meta.own_metrics() if trial.lineup in mix else ():
            samples[name].append(Sample(value, trial.weight * mix[trial.lineup], None))
    return {name: mean(each) for name, each in sorted(samples.items())}


def _estimate(episode: int, samples: Sequence[Sample]) -> EpisodeScore:
    return EpisodeScore(episode, mean(samples), standard_error(samples))


def _since_switch(results: Sequence[_Result], every: int) -> tuple[EpisodeScore, ...]:
    """The first stint is left out, as there was nothing to forget before it."""
    samples = collections.defaultdict(list)
    for result in results:
        for index, outcome in enumerate(result.outcomes[every:]):
            samples[index % every + 1].append(result.sample(outcome.score))
    return tuple(itertools.starmap(_estimate, samples.items()))


def _crossed(play: Play, results: Sequence[_Result]) -> tuple[Pairing, ...]:
    """The same trials again, under each writer and each reader."""
    pairings = []
    for writer, reader in itertools.product(_PAIRED, repeat=2):
        cast = {"agent": _PAIRED[writer], "player": _PAIRED[reader]}
        played = play([dataclasses.replace(each.trial.matchup, **cast) for each in results])
        samples = collections.defaultdict(list)
        for result, meta in zip(results, played, strict=True):
            for number, outcome in enumerate(meta.outcomes, start=1):
                samples[number].append(result.sample(outcome.score))
        scores = tuple(itertools.starmap(_estimate, samples.items()))
        pairings.append(Pairing(writer, reader, scores))
    return tuple(pairings)


def _lineups(pool: Pool, seats: int) -> Mix:
    """Every way to fill the other seats from `pool`, with its probability."""
    if seats > 2 and len(pool) ** (seats - 1) > _MOST_LINEUPS:
        return {None: 1.0}
    lineups = itertools.product(pool, repeat=seats - 1)
    return {lineup: math.prod((pool[each] for each in lineup), start=1.0) for lineup in lineups}


def _has_control(settings: Settings, game: Game, agent: Contestant) -> bool:
    rollout = settings.rollout
    remembers = isinstance(agent, LanguageModel) and load_design(rollout.memory)().remembers
    wanted = settings.eval.memory_control and not rollout.stop_on_success
    return wanted and remembers and game.held_out_tasks != 1


def _all_scripted(opponents: Iterable[Contestant]) -> bool:
    return not any(isinstance(each, LanguageModel) for each in opponents)


def _by_lineup(
    trials: Sequence[Trial], played: Sequence[MetaEpisode], originals: Sequence[MetaEpisode]
) -> dict[Lineup | None, list[_Result]]:
    results = collections.defaultdict(list)
    for trial, meta in zip(trials, played, strict=True):
        paired = () if trial.origin is None else originals[trial.origin].outcomes
        successes = (number for number, each in enumerate(meta.outcomes, 1) if each.success)
        first, turns = next(successes, math.inf), meta.turns_by_episode()
        theirs = collections.defaultdict(list)
        for turn in meta.opponent_turns:
            theirs[turn.episode].append(turn)
        result = _Result(trial, meta.outcomes, turns, theirs, first, trial.weight, paired)
        results[trial.lineup].append(result)
    return results


def _select(
    results: dict[Lineup | None, list[_Result]], mix: Mix, seat: int | None
) -> list[_Result]:
    return [
        result._replace(weight=result.weight * share)
        for lineup, share in mix.items()
        for result in results[lineup]
        if seat in (None, result.trial.matchup.seat)
    ]


def _total(opponent: str, results: Sequence[_Result]) -> Total:
    sums = [each.sample(math.fsum(outcome.score for outcome in each.outcomes)) for each in results]
    return Total(opponent, mean(sums), standard_error(sums))


def _row(
    opponent: str,
    episode: int,
    seat: int | None,
    results: Sequence[_Result],
    controls: Sequence[_Result],
    contest: bool,
) -> ScoreRow:
    def measure(value: Callable[[Outcome], float]) -> list[Sample]:
        reached = (result for result in results if len(result.outcomes) >= episode)
        return [result.sample(value(result.outcomes[episode - 1])) for result in reached]

    def mean_of_turns(value: Callable[[Turn], float]) -> float | None:
        return mean([r.sample(value(turn)) for r in results for turn in r.turns.get(episode, ())])

    theirs = [r.sample(turn.invalid) for r in results for turn in r.opponent_turns.get(episode, ())]
    scores = measure(lambda outcome: outcome.score)
    passes = [result.sample(result.first_success <= episode) for result in results]
    borrowed = [each.sample(each.outcomes[0].score) for each in controls]
    own, control = mean(scores), mean(borrowed)
    gains = [
        each.sample(each.paired[episode - 1].score - each.outcomes[0].score if each.paired else 0)
        for each in controls
    ]
    return ScoreRow(
        opponent=opponent,
        episode=episode,
        seat=seat,
        n=len(scores),
        score=own,
        stderr=standard_error(scores),
        success=mean(measure(lambda outcome: outcome.success)),
        draws=mean(measure(lambda each: not each.success and each.score >= 0)) if contest else None,
        losses=mean(measure(lambda each: not each.success and each.score < 0)) if contest else None,
        pass_at_k=mean(passes) or 0.0,
        control=control,
        gain=None if own is None or control is None else own - control,
        gain_stderr=standard_error(gains),
        exact=all(result.trial.exact for result in results),
        invalid_share=mean_of_turns(lambda turn: turn.invalid),
        cut_off_share=mean_of_turns(lambda turn: turn.cut_off),
        memory_dropped_share=mean_of_turns(lambda turn: turn.dropped > 0),
        opponent_invalid_share=mean(theirs),
        turn_tokens=mean_of_turns(lambda turn: len(turn.prompt) + len(turn.response.tokens)),
        control_stderr=standard_error(borrowed),
        control_exact=bool(controls) and all(each.trial.exact for each in controls),
    )
