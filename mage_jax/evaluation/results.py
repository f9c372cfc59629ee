"""The result of an evaluation, as data and as a table."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.markup import escape
from rich.table import Table

from mage_jax.games.protocol import Yardsticks

WHOLE_POOL = "all"  # The opponent's name in rows for the whole weighted training pool.
_EPISODES_IN_A_TABLE = 3  # With their standard errors, so many fit in 80 columns.
_MOST_EPISODES_SHOWN = 12
_TURN_SHARES = {
    "invalid_share": "invalid turns %",
    "cut_off_share": "cut-off turns %",
    "memory_dropped_share": "memory dropped %",
}


@dataclasses.dataclass(frozen=True)
class ScoreRow:
    """One episode against one opponent. A value is None where nothing was played to measure it.

    Attributes:
      seat: From 0, or None for both seats together.
      n: The episodes played.
      stderr: 0 where the deals were enumerated, and also where all samples came out alike.
      success, draws, losses: Shares of the episodes played; the last two need two seats.
      pass_at_k: The share of meta-episodes with a success in this episode or an earlier one.
      control: The score with the memory of an unrelated meta-episode.
      gain: score − control, which is what adapting is worth.
      exact: Whether every possible meta-episode was played, rather than a sample.
      invalid_share, cut_off_share, memory_dropped_share: Of the agent's turns in the episode and
        the reflection before it: those with no usable tag, at the limit, or with memory left out.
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


@dataclasses.dataclass(frozen=True)
class Total:
    """The score against one opponent, summed over the episodes of a meta-episode."""

    opponent: str
    score: float | None
    stderr: float | None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`rows` pool the seats; `seat_rows` repeat them for each seat of a two-seat game."""

    rows: tuple[ScoreRow, ...]
    seat_rows: tuple[ScoreRow, ...]
    yardsticks: Yardsticks | None
    totals: tuple[Total, ...] = ()

    def to_json(self) -> dict[str, Any]:
        result = dataclasses.asdict(self)
        return result | {"yardsticks": {k: v for k, v in (result["yardsticks"] or {}).items() if v}}

    def __rich__(self) -> Group:
        last = max(row.episode for row in self.rows)
        shown, notes = list(range(1, last + 1)), []
        if last > _MOST_EPISODES_SHOWN:
            shown = sorted({1, 2, last // 4, last // 2, 3 * last // 4, last})
            notes.append(f"These are {len(shown)} of the {last} episodes; --json has them all.")
        starts = range(0, len(shown), _EPISODES_IN_A_TABLE)
        tables = [self._table(shown[start : start + _EPISODES_IN_A_TABLE]) for start in starts]
        if last > _MOST_EPISODES_SHOWN:
            tables.append(self._totals_table())
        return Group(*tables, *notes, "± is one standard error; a score without it is exact.")

    def _table(self, episodes: Sequence[int]) -> Table:
        table = _new_table("Score", *(f"episode {episode}" for episode in episodes))
        by_opponent = collections.defaultdict(list)
        for row in self.rows:
            if row.episode in episodes:
                by_opponent[row.opponent].append(row)
        pool = by_opponent.pop(WHOLE_POOL)
        table.add_row("agent", *map(_score, pool), style="bold")
        if any(row.control is not None for row in pool):
            table.add_row("with unrelated memory", *(_figure(row.control) for row in pool))
            gains = (_figure(r.gain, r.gain_stderr, r.exact and not r.gain_stderr) for r in pool)
            table.add_row("gain from memory", *gains)
        if best := self.yardsticks:
            labels = {"best without memory": best.memoryless, "best possible": best.best_possible}
            for label, scores in labels.items():
                if scores:
                    table.add_row(label, *(_figure(scores[episode - 1]) for episode in episodes))
        table.add_section()
        if self.seat_rows:
            shares = ((row.success, row.draws, row.losses) for row in pool)
            table.add_row("win/draw/loss %", *("/".join(map(_percent, each)) for each in shares))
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
        return table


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


def _percent(share: float | None, decimals: int = 0) -> str:
    return "–" if share is None else f"{100 * share:.{decimals}f}"
