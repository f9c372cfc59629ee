"""The result of an evaluation, as data and as a table."""

import dataclasses
from typing import Any

from rich import box
from rich.markup import escape
from rich.table import Table

from mage_jax.games.protocol import Yardsticks

WHOLE_POOL = "all"  # The opponent's name in rows for the whole weighted training pool.


@dataclasses.dataclass(frozen=True)
class ScoreRow:
    """One episode against one opponent. A value is None where nothing was played to measure it.

    Attributes:
      seat: From 0, or None for both seats together.
      n: The episodes played.
      stderr: 0 where the deals were enumerated.
      success, draws, losses: Shares of the episodes played; the last two need two seats.
      pass_at_k: The share of meta-episodes with a success in this episode or an earlier one.
      control: The score with the memory of an unrelated meta-episode.
      gain: score − control, which is what adapting is worth.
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


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`rows` pool the seats; `seat_rows` repeat them for each seat of a two-seat game."""

    rows: tuple[ScoreRow, ...]
    seat_rows: tuple[ScoreRow, ...]
    yardsticks: Yardsticks | None

    def to_json(self) -> dict[str, Any]:
        result = dataclasses.asdict(self)
        return result | {"yardsticks": {k: v for k, v in (result["yardsticks"] or {}).items() if v}}

    def __rich__(self) -> Table:
        episodes = sorted({row.episode for row in self.rows})
        table = Table("Score", box=box.SIMPLE_HEAD, caption_justify="left")
        table.caption = "± is one standard error; a score without it is exact."
        for episode in episodes:
            table.add_column(f"episode {episode}", justify="right")
        pool = [row for row in self.rows if row.opponent == WHOLE_POOL]
        table.add_row("agent", *(_figure(row.score, row.stderr) for row in pool), style="bold")
        if any(row.control is not None for row in pool):
            table.add_row("with unrelated memory", *(_figure(row.control) for row in pool))
            table.add_row("gain from memory", *(_figure(row.gain, row.gain_stderr) for row in pool))
        if self.yardsticks:
            table.add_row("best without memory", *map(_figure, self.yardsticks.memoryless))
            if self.yardsticks.best_possible:
                table.add_row("best possible", *map(_figure, self.yardsticks.best_possible))
        table.add_section()
        if self.seat_rows:
            shares = ((row.success, row.draws, row.losses) for row in pool)
            table.add_row("win/draw/loss %", *("/".join(map(_percent, each)) for each in shares))
        else:
            table.add_row("success %", *(_percent(row.success) for row in pool))
        table.add_row("pass@k %", *(_percent(row.pass_at_k) for row in pool))
        table.add_section()
        for name in dict.fromkeys(row.opponent for row in self.rows if row.opponent != WHOLE_POOL):
            rows = (row for row in self.rows if row.opponent == name)
            table.add_row(f"against {escape(name)}", *(_figure(r.score, r.stderr) for r in rows))
        return table


def _figure(value: float | None, stderr: float | None = None) -> str:
    if value is None:
        return "–"
    return f"{value:.3f}" + (f" ± {stderr:.3f}" if stderr else "")


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.0f}"
