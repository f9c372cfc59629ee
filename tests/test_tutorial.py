"""The tutorial's own files and commands, run in order in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import read_lines

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
# The commands of the first section install the package, which test_installing.py covers.
BLOCKS = re.findall(
    r"(?:Save this as\s`([\w.]+)`:\n\n)?^```(sh|python)\n(.*?)^```",
    PAGE.partition("\n## 2. ")[2],
    re.DOTALL | re.MULTILINE,
)


def follow(folder, steps=None):
    """Returns all that the commands print. `steps` replaces the page's number of training steps.

    The warm start stays whole: without it no two replies coincide, and a step takes far longer.
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    how = {"cwd": folder, "env": os.environ | {"PATH": path, "XLA_FLAGS": ""}, "text": True}
    printed = ""
    for file, language, code in BLOCKS:
        if file:
            shorter = re.sub(r"config\.steps = \d+", f"config.steps = {steps}", code)
            (folder / file).write_text(shorter if steps else code)
        else:
            command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            printed += subprocess.check_output(command, stdin=subprocess.DEVNULL, **how)
    return printed


@pytest.mark.slow
def test_the_commands_run_with_fewer_steps(tmp_path):
    pytest.importorskip("torch")
    printed = follow(tmp_path, steps=1)
    prompt = PAGE.partition("The last of them is:\n\n```\n")[2].partition("```")[0]
    assert prompt and prompt in printed
    run = tmp_path / "runs/doors"
    assert [row["step"] for row in read_lines(run / "evaluations.jsonl")] == [0, 1]
    assert len(read_lines(run / "warm_start.jsonl")) == 20
    assert (run / "report.html").exists() and (tmp_path / "models/doors/model.safetensors").exists()


@pytest.mark.slow
def test_the_model_learns_to_act_on_its_note(tmp_path):
    pytest.importorskip("torch")
    assert follow(tmp_path).endswith("<action>green</action>\n")
    last = read_lines(tmp_path / "runs/doors/evaluations.jsonl")[-1]["rows"]
    assert [row["score"] for row in last] == pytest.approx([1 / 3, 1])
    assert last[1]["control"] == pytest.approx(1 / 3)
