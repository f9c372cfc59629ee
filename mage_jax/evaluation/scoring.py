"""Plays an agent's trials and sums them up by opponent, episode and seat."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from mage_jax.config.settings import Settings
from mage_jax.evaluation.results import WHOLE_POOL, Evaluation, ScoreRow, Total
from mage_jax.evaluation.statistics import Sample, mean, standard_error
from mage_jax.evaluation.trials import Play, Trial, control_trials, make_trials
from mage_jax.games.loading import load_opponent
from mage_jax.games.protocol import Game, Outcome
from mage_jax.population.pool import Pool
from mage_jax.rollout.contestants import NOBODY, Contestant, Model
from mage_jax.rollout.records import MetaEpisode, Turn


@dataclasses.dataclass(frozen=True)
class _Result:
    """A trial that has been played, weighted for the row that it is part of."""

    trial: Trial
    outcomes: Sequence[Outcome]
    turns: Mapping[int, Sequence[Turn]]  # By episode.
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
) -> Evaluation:
    """Scores `agent` against the weighted `pool` and each of `held_out`, with its memory control.

    Args:
      play: Plays matchups, with the weights of all these contestants loaded.
      record: Is given the meta-episodes that were scored, without those of the control.
    """

    def deterministic(player: Contestant) -> bool:
        if isinstance(player, Model):
            return settings.eval.temperature == 0
        return player == NOBODY or load_opponent(game, player.name).deterministic

    # The memory control of enumerated trials needs enumerated memories to be exact.
    enumerable = all(map(deterministic, [agent, *pool]))
    opponents = list(dict.fromkeys([*pool, *held_out]))
    trials = [
        trial
        for each in opponents
        for trial in make_trials(settings, game, agent, each, enumerable and deterministic(each))
    ]
    played = play([trial.matchup for trial in trials])
    record(played)
    rollout, episodes = settings.rollout, len(trials[0].matchup.starts)
    controls = []
    remembers = (
        isinstance(agent, Model) and rollout.memory != "none" and not rollout.stop_on_success
    )
    if settings.eval.memory_control and remembers and game.held_out_tasks != 1:
        controls = control_trials(trials, played, pool, game, settings.eval.tasks)
    own = _by_opponent(trials, played, played)
    borrowed = _by_opponent(controls, play([trial.matchup for trial in controls]), played)

    mixes = {WHOLE_POOL: pool} | {each.name: {each: 1.0} for each in opponents if each != NOBODY}

    def rows_for(seat: int | None) -> tuple[ScoreRow, ...]:
        rows = []
        for name, mix in mixes.items():
            results = _select(own, mix, seat)
            control = _select(borrowed, mix, seat) if _no_model_in(mix) else []
            rows += [_row(name, n, seat, results, control, game) for n in range(1, episodes + 1)]
        return tuple(rows)

    yardsticks = None
    if not rollout.stop_on_success and _no_model_in(pool):
        scripts = [(load_opponent(game, e.name), w) for e, w in pool.items() if e != NOBODY]
        yardsticks = game.yardsticks(scripts, episodes, rollout.redeal)
    seat_rows = rows_for(0) + rows_for(1) if game.seats == 2 else ()
    totals = tuple(_total(name, _select(own, mix, None)) for name, mix in mixes.items())
    return Evaluation(rows_for(None), seat_rows, yardsticks, totals)


def _no_model_in(pool: Pool) -> bool:
    return not any(isinstance(each, Model) for each in pool)


def _by_opponent(
    trials: Sequence[Trial], played: Sequence[MetaEpisode], originals: Sequence[MetaEpisode]
) -> dict[Contestant, list[_Result]]:
    results = collections.defaultdict(list)
    for trial, meta in zip(trials, played, strict=True):
        paired = () if trial.origin is None else originals[trial.origin].outcomes
        turns = collections.defaultdict(list)
        for turn in meta.turns:
            turns[turn.episode].append(turn)
        result = _Result(trial, meta.outcomes, turns, trial.weight, paired)
        results[trial.matchup.opponent].append(result)
    return results


def _select(results: dict[Contestant, list[_Result]], mix: Pool, seat: int | None) -> list[_Result]:
    return [
        dataclasses.replace(result, weight=result.weight * share)
        for opponent, share in mix.items()
        for result in results[opponent]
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
    game: Game,
) -> ScoreRow:
    def measure(value: Callable[[Outcome], float]) -> list[Sample]:
        reached = (result for result in results if len(result.outcomes) >= episode)
        return [result.sample(value(result.outcomes[episode - 1])) for result in reached]

    def share_of_turns(holds: Callable[[Turn], bool]) -> float | None:
        return mean([r.sample(holds(turn)) for r in results for turn in r.turns.get(episode, ())])

    scores = measure(lambda outcome: outcome.score)
    passes = [r.sample(any(each.success for each in r.outcomes[:episode])) for r in results]
    controls = [each for each in controls if len(each.trial.matchup.memory) == episode - 1]
    own, control = mean(scores), mean([each.sample(each.outcomes[0].score) for each in controls])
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
        draws=mean(measure(lambda outcome: outcome.score == 0)) if game.seats == 2 else None,
        losses=mean(measure(lambda outcome: outcome.score < 0)) if game.seats == 2 else None,
        pass_at_k=mean(passes) or 0.0,
        control=control,
        gain=None if own is None or control is None else own - control,
        gain_stderr=standard_error(gains),
        exact=all(result.trial.exact for result in results),
        invalid_share=share_of_turns(lambda turn: turn.invalid),
        cut_off_share=share_of_turns(lambda turn: turn.cut_off),
        memory_dropped_share=share_of_turns(lambda turn: turn.dropped > 0),
    )
