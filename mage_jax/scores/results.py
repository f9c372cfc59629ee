"""The result of an evaluation, as data and as a table."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.markup import escape
from rich.table import Table

from mage_jax.config.mixture import MAIN
from mage_jax.errors import printable
from mage_jax.games.protocol import Yardsticks
from mage_jax.rollout.endpoints import ApiUsage
from mage_jax.rollout.records import MOST_EPISODES_SHOWN, reported_episodes

WHOLE_POOL = "all"  # The opponent's name in rows for the whole weighted training pool.
_EPISODES_IN_A_TABLE = 3  # With their standard errors, so many fit in 80 columns.
# JSON has these only where they hold something.
_OPTIONAL = ("games", "api_usage", "since_switch", "crossed", "metrics")
_TURN_SHARES = {
    "invalid_share": "invalid turns %",
    "cut_off_share": "cut-off turns %",
    "memory_dropped_share": "memory dropped %",
    "opponent_invalid_share": "opponents' invalid turns %",
}


@dataclasses.dataclass(frozen=True)
class ScoreRow:
    """One episode against one opponent. A value is None where nothing was played to measure it.

    Attributes:
      seat: From 0, or None for all seats together.
      n: The episodes played.
      stderr: 0 where the deals were enumerated, and also where all samples came out alike.
      success, draws, losses: Shares of the episodes played; the last two need a zero-sum game.
      pass_at_k: The share of meta-episodes with a success in this episode or an earlier one.
      control: The score with the memory of an unrelated meta-episode.
      gain: score − control, which is what adapting is worth.
      exact: Whether every possible meta-episode was played, rather than a sample.
      invalid_share, cut_off_share, memory_dropped_share: Of the agent's turns in the episode and
        the reflection before it: those with no usable tag, at the limit, or with memory left out.
      opponent_invalid_share: The same of the language models in the other seats, if any.
      control_exact: Whether `control` is exact too. It takes more trials, so it may be sampled.
      turn_tokens: The mean length of a prompt and its reply, in those turns of the agent.
    """

    opponent: str
    episode: int
    seat: int | None
    n: int
    score: float | None
    stderr: float | None
    success: float | None
    draws: float | None
    losses: float | None
    pass_at_k: float
    control: float | None
    gain: float | None
    gain_stderr: float | None
    exact: bool = False
    invalid_share: float | None = None
    cut_off_share: float | None = None
    memory_dropped_share: float | None = None
    control_stderr: float | None = None
    control_exact: bool = False
    opponent_invalid_share: float | None = None
    turn_tokens: float | None = None


@dataclasses.dataclass(frozen=True)
class Total:
    """The score against one opponent, summed over the episodes of a meta-episode."""

    opponent: str
    score: float | None
    stderr: float | None


@dataclasses.dataclass(frozen=True)
class EpisodeScore:
    """The score against the whole pool in one episode."""

    episode: int
    score: float | None
    stderr: float | None


@dataclasses.dataclass(frozen=True)
class Pairing:
    """The scores when `reader` acts on the notes of `writer`. Each is `trained` or `starting`."""

    writer: str
    reader: str
    scores: tuple[EpisodeScore, ...]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`rows` pool the seats; `seat_rows` repeat them for each seat of a game with several.

    Beyond 100 episodes, only the whole pool's `rows` have every episode. The others have a few.

    Attributes:
      games: The evaluation of each game of `game.mixture`, by label. The rest is the main game's.
      api_usage: What all of them used of models behind an API, if any played.
      since_switch: Under `population.switch_every`, the scores of the first episode after a switch,
        of the second, and so on.
      crossed: Each writer with each reader, if that was asked for.
      metrics: The mean over all episodes of the game's own, named as in `metrics.jsonl`.
    """

    rows: tuple[ScoreRow, ...]
    seat_rows: tuple[ScoreRow, ...]
    yardsticks: Yardsticks | None
    totals: tuple[Total, ...] = ()
    games: Mapping[str, "Evaluation"] = dataclasses.field(default_factory=dict)
    api_usage: ApiUsage | None = None
    since_switch: tuple[EpisodeScore, ...] = ()
    crossed: tuple[Pairing, ...] = ()
    metrics: Mapping[str, float | None] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_games(cls, games: Mapping[str, "Evaluation"], usage: ApiUsage) -> "Evaluation":
        """The evaluations of a run's games, by label, as one."""
        others = {label: each for label, each in games.items() if label != MAIN}
        return dataclasses.replace(
            games[MAIN], games=others, api_usage=usage if usage.calls else None
        )

    def to_json(self) -> dict[str, Any]:
        result = dataclasses.asdict(dataclasses.replace(self, games={}))
        known = (result["yardsticks"] or {}).items()
        result["yardsticks"] = {name: value for name, value in known if value not in ((), None)}
        result["games"] = {label: each.to_json() for label, each in self.games.items()}
        return {name: value for name, value in result.items() if value or name not in _OPTIONAL}

    def __rich__(self) -> Group:
        parts = self._parts()
        for label, evaluation in self.games.items():
            parts += [f"[bold]The game '{label}'", *evaluation._parts()]
        if self.games:
            parts.insert(0, "[bold]The main game")
        parts.append("± is one standard error; a score without it is exact.")
        if usage := self.api_usage:
            parts.append(
                f"{usage.calls:,} API calls used {usage.prompt_tokens:,} prompt tokens and"
                f" {usage.completion_tokens:,} completion tokens."
            )
        return Group(*parts)

    def _parts(self) -> list[RenderableType]:
        last = max(row.episode for row in self.rows)
        shown = reported_episodes(last, MOST_EPISODES_SHOWN)
        parts: list[RenderableType] = [*map(self._table, _columns(last))]
        if len(shown) < last or (self.yardsticks and self.yardsticks.best_total is not None):
            parts.append(self._totals_table())
        if any(value or name.startswith("metric/") for name, value in self.metrics.items()):
            parts.append(table := _new_table("Mean of all episodes", "value"))
            for name, value in self.metrics.items():
                table.add_row(escape(printable(name.removeprefix("metric/"))), _figure(value))
        if self.since_switch:
            parts += _score_tables("Since the last switch", {"agent": self.since_switch})
        if self.crossed:
            pairs = {f"{each.writer}, {each.reader}": each.scores for each in self.crossed}
            parts += _score_tables("Writer, reader", pairs)
        if len(shown) < last:
            parts.append(f"These are {len(shown)} of the {last} episodes; --json has them all.")
        return parts

    def _table(self, episodes: Sequence[int]) -> Table:
        table = _new_table("Score", *(f"episode {episode}" for episode in episodes))
        by_opponent = collections.defaultdict(list)
        for row in self.rows:
            if row.episode in episodes:
                by_opponent[row.opponent].append(row)
        pool = by_opponent.pop(WHOLE_POOL)
        table.add_row("agent", *map(_score, pool), style="bold")
        if any(row.control is not None for row in pool):
            controls = (_figure(r.control, r.control_stderr, r.control_exact) for r in pool)
            table.add_row("with unrelated memory", *controls)
            gains = (_figure(r.gain, r.gain_stderr, r.exact and r.control_exact) for r in pool)
            table.add_row("gain from memory", *gains)
        if best := self.yardsticks:
            labels = {"best without memory": best.memoryless, "best possible": best.best_possible}
            for label, scores in labels.items():
                if scores:
                    table.add_row(label, *(_figure(scores[episode - 1]) for episode in episodes))
        table.add_section()
        if any(row.draws is not None for row in self.rows):
            shares = ((row.success, row.draws, row.losses) for row in pool)
            table.add_row("win/draw/loss %", *map(_whole_percentages, shares))
        else:
            table.add_row("success %", *(_percent(row.success) for row in pool))
        table.add_row("pass@k %", *(_percent(row.pass_at_k) for row in pool))
        for field, label in _TURN_SHARES.items():
            if any(getattr(row, field) for row in self.rows):
                table.add_row(label, *(_percent(getattr(row, field), 1) for row in pool))
        table.add_section()
        for name, rows in by_opponent.items():
            table.add_row(f"against {escape(name)}", *map(_score, rows))
        return table

    def _totals_table(self) -> Table:
        table = _new_table("Sum of all episodes", "score")
        exact = {row.opponent: row.exact for row in self.rows}
        for total in self.totals:
            label = "agent" if total.opponent == WHOLE_POOL else f"against {escape(total.opponent)}"
            table.add_row(label, _figure(total.score, total.stderr, exact[total.opponent]))
            if total.opponent == WHOLE_POOL and (best := self.yardsticks):
                table.add_row("best possible", _figure(best.best_total))
        return table


def _columns(episodes: int) -> list[list[int]]:
    """The episodes that each of several tables shows."""
    shown = reported_episodes(episodes, MOST_EPISODES_SHOWN)
    starts = range(0, len(shown), _EPISODES_IN_A_TABLE)
    return [shown[start : start + _EPISODES_IN_A_TABLE] for start in starts]


def _score_tables(title: str, rows: Mapping[str, Sequence[EpisodeScore]]) -> list[Table]:
    tables = []
    for episodes in _columns(min(map(len, rows.values()))):
        table = _new_table(title, *(f"episode {episode}" for episode in episodes))
        for label, scores in rows.items():
            shown = (scores[episode - 1] for episode in episodes)
            table.add_row(label, *(_figure(each.score, each.stderr, False) for each in shown))
        tables.append(table)
    return tables


def _new_table(title: str, *columns: str) -> Table:
    """A table whose labels wrap, so that no digit is ever cut off."""
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(title, overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", no_wrap=True)
    return table


def _score(row: ScoreRow) -> str:
    return _figure(row.score, row.stderr, row.exact)


def _figure(value: float | None, stderr: float | None = None, exact: bool = True) -> str:
    if value is None:
        return "–"
    error = "?" if stderr is None else f"{stderr:.3f}"
    return f"{value:.3f}" if exact else f"{value:.3f} ± {error}"


def _whole_percentages(shares: Sequence[float | None]) -> str:
    """Rounds the running sum, so that the parts add up to 100."""
    if None in shares:
        return "–"
    sums = [round(100 * total) for total in itertools.accumulate(each or 0 for each in shares)]
    return "/".join(str(after - before) for before, after in itertools.pairwise([0, *sums]))


def _percent(share: float | None, decimals: int = 0) -> str:
    return "–" if share is None else f"{100 * share:.{decimals}f}"
