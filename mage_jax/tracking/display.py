"""Progress on standard error: a live panel on a terminal, and otherwise a line a step."""

import collections
import contextlib
import datetime
import statistics
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from mage_jax.rollout.records import MOST_EPISODES_SHOWN, reported_episodes

Metrics = Mapping[str, float]
_RECENT_STEPS = 20
_AGES = 1e13  # A `timedelta` holds little more, in seconds.
_HEALTH = {
    "loss": "loss",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "gradient",
    "logprob_gap": "log-prob gap",
    "invalid_share": "invalid",
}


@contextlib.contextmanager
def progress(
    steps: int, console: Console | None = None
) -> Iterator[Callable[[int, Metrics], None]]:
    """Gives a function to call with each step's metrics."""
    console = console or Console(stderr=True)
    recent: collections.deque[Metrics] = collections.deque(maxlen=_RECENT_STEPS)
    live = Live("Compiling…", console=console, auto_refresh=False, redirect_stdout=False)

    def show(step: int, row: Metrics) -> None:
        recent.append(row)
        seconds = statistics.median(each["time/step"] for each in recent)
        left = datetime.timedelta(seconds=round(min(seconds * (steps - step), _AGES)))
        heading = f"step {step}/{steps}, {left} left"
        health = ", ".join(
            f"{label} {row[key]:.3g}" for key, label in _HEALTH.items() if key in row
        )
        if not console.is_terminal:
            scores = " ".join(f"{score:+.3f}" for score in _scores([row]))
            print(f"{heading} | score {scores} | {health}", file=console.file, flush=True)
            return
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(steps, step, width=30), heading)
        scores = "  ".join(f"[bold]{score:+.3f}[/]" for score in _scores(list(recent)))
        speed = f"{seconds:.2f} s a step, {row['speed/tokens_per_second']:,.0f} tokens a second"
        score_line = f"score by episode, last {len(recent)} steps:  {scores}"
        live.update(Group(bar, score_line, f"[dim]{health}\n{speed}"), refresh=True)

    with live if console.is_terminal else contextlib.nullcontext():
        yield show


def _scores(rows: list[Metrics]) -> list[float]:
    series = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if name.startswith("score/episode_"):
                series[int(name.rpartition("_")[2])].append(value)
    shown = reported_episodes(max(series, default=0), MOST_EPISODES_SHOWN)
    return [statistics.fmean(series[episode]) for episode in shown if episode in series]
