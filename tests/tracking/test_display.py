import io
import math
import re
import types

import pytest
from rich.console import Console

from mage_jax import tracking

ROW = {"time/step": 2.0, "speed/tokens_per_second": 12345.6, "loss": math.nan, "entropy": 0.5}
SCORES = {"score/episode_10": 3.0, "score/episode_1": 1.0, "score/episode_2": -2.0}


def shown(terminal):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=terminal, width=100, _environ={"TERM": "xterm"})
    with tracking.progress(100, console) as show:
        show(9, ROW | SCORES)
        show(10, ROW | {"score/episode_1": 0.0})
    return screen.getvalue()


def test_a_log_file_gets_plain_lines():
    assert shown(terminal=False).splitlines() == [
        "step 9/100, 0:03:02 left | score +1.000 -2.000 +3.000 | loss nan, entropy 0.5",
        "step 10/100, 0:03:00 left | score +0.000 | loss nan, entropy 0.5",
    ]


def test_a_terminal_gets_a_panel_that_is_redrawn_in_place():
    screen = shown(terminal=True)
    _, erase_line, panel = screen.rpartition("\x1b[2K")
    assert erase_line and "step 9/100" in screen and "step 9/100" not in panel
    for part in ("step 10/100, 0:03:00 left", "━", "+0.500", "-2.000", "12,346 tokens a second"):
        assert part in re.sub(r"\x1b\[[\d;]*m", "", panel)
    assert "\x1b[?25h" in panel  # The cursor is back.


@pytest.fixture
def logged(monkeypatch):
    """The line of each step that gets one, on a clock that only the steps move."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(tracking, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    def log(steps, taken, more=lambda step: {}):
        file = io.StringIO()
        with tracking.progress(steps, Console(file=file, force_terminal=False)) as show:
            for step in taken:
                row = ROW | {"time/step": 0.1, "score/episode_1": step} | more(step)
                clock.now += row["time/step"]
                show(step, row)
        lines = file.getvalue().splitlines()
        return {int(re.match(r"step (\d+)/", line)[1]): line for line in lines}

    return log


@pytest.mark.parametrize(("first", "last"), [(1, 1), (1, 2), (1, 25), (976, 1000)])
def test_a_short_command_logs_every_step(logged, first, last):
    assert list(logged(last, range(first, last + 1))) == list(range(first, last + 1))


def test_a_long_command_logs_25_steps_between_its_first_and_last_with_mean_scores(logged):
    lines = logged(361, range(101, 362))
    assert list(lines) == list(range(101, 362, 10))
    assert "score +101.000" in lines[101] and "score +106.500" in lines[111]


def test_a_log_is_not_quiet_for_over_a_minute_and_ends_with_the_last_step_taken(logged):
    assert list(logged(10**6, range(1, 10), lambda _: {"time/step": 20.0})) == [1, 4, 7, 9]


def test_a_log_says_that_memory_was_dropped_from_the_first_step_on(logged):
    shares = {3: 0.004, 5: 0.25}
    lines = logged(261, range(1, 22), lambda step: {"memory_dropped_share": shares.get(step, 0.0)})
    said = {step: line.partition(", memory dropped ")[2] for step, line in lines.items()}
    assert said == {1: "", 3: "0.4%", 11: "25%", 21: ""}


def test_the_panel_says_that_memory_was_dropped():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})
    with tracking.progress(100, console) as show:
        show(1, ROW | {"memory_dropped_share": 0.5})
    assert "memory dropped 50%" in re.sub(r"\x1b\[[\d;]*m", "", screen.getvalue())
    assert all(map(tracking.LineSchedule(100, console).is_due, range(1, 101)))
