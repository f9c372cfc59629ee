import io
import math
import re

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


def test_a_log_file_gets_one_plain_line_a_step():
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
