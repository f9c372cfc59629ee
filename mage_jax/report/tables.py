"""The page's table of opponents."""

import collections
import dataclasses

from mage_jax.evaluation.results import WHOLE_POOL
from mage_jax.population.pool import fixed_part, parse_pool
from mage_jax.report.runs import Estimate, JsonObject, Variant, by_episode
from mage_jax.rollout.records import MOST_EPISODES_SHOWN, reported_episodes

_LAST_EPISODE = {"success": "", "pass_at_k": "", "gain": "gain_stderr"}


@dataclasses.dataclass(frozen=True)
class OpponentRow:
    """`share` of the training pool is None for a held-out opponent; `last` is the last episode."""

    name: str
    share: float | None
    scores: dict[int, Estimate]
    last: dict[str, Estimate]


@dataclasses.dataclass(frozen=True)
class OpponentTable:
    """The first row is the whole pool. `scale` is the score that gets the strongest colour.

    Attributes:
      game: The label in `game.mixture`, or empty for the main game.
    """

    variant: Variant
    steps: list[int]
    seeds: int
    episodes: list[int]
    rows: list[OpponentRow]
    scale: float
    game: str


def opponent_tables(variant: Variant) -> list[OpponentTable]:
    """A table for each game that has been evaluated."""
    by_game = collections.defaultdict(list)
    for latest in variant.latest_evaluations():
        for game, evaluation in {"": latest, **latest.get("games", {})}.items():
            by_game[game].append(evaluation | {"step": latest["step"]})
    return [_table(variant, game, evaluations) for game, evaluations in by_game.items()]


def _table(variant: Variant, game: str, evaluations: list[JsonObject]) -> OpponentTable:
    field = f"game.mixture.{game}.opponents" if game else "population.opponents"
    pool = fixed_part(parse_pool(variant.runs[0].fields.get(field, ())))
    shares = {WHOLE_POOL: 1.0} | {opponent.name: share for opponent, share in pool.items()}
    played = [row for evaluation in evaluations for row in evaluation["rows"]]
    episodes = reported_episodes(max(row["episode"] for row in played), MOST_EPISODES_SHOWN)
    rows = []
    for name in dict.fromkeys(row["opponent"] for row in played):
        last = {
            column: found
            for column, error in _LAST_EPISODE.items()
            if (found := by_episode(evaluations, name, column, error).get(episodes[-1]))
        }
        scores = by_episode(evaluations, name, "score", "stderr")
        rows.append(OpponentRow(name, shares.get(name), scores, last))
    scale = max(abs(score.mean) for row in rows for score in row.scores.values())
    steps = sorted({evaluation["step"] for evaluation in evaluations})
    return OpponentTable(variant, steps, len(evaluations), episodes, rows, scale, game)
