import numpy as np
import pytest

from benchmarks import ablations
from mage_jax.config.validation import freeze
from tests.commands import contents


def test_the_arms_differ_and_play_equal_numbers_of_episodes_to_the_end():
    arms = [freeze(ablations.arm_config(name, seed=3, steps=90)) for name in ablations.ARMS]
    assert len(set(map(repr, arms))) == len(arms)
    assert {a.rollout.groups * a.rollout.group_size * a.rollout.episodes for a in arms} == {768}
    assert {(a.seed, a.steps, a.rollout.stop_on_success) for a in arms} == {(3, 90, False)}
    assert {a.optimizer.decay_steps for a in arms} == {90 * 300 // 450, 90 * 1000 // 1100}


def test_the_table_has_students_intervals_and_paired_differences():
    mage = np.array([[0.1, 0.1, 0.1], [0.1, 0.1, 0.2], [0.1, 0.1, 0.3]])
    assert ablations.table({"mage": mage, "grpo": mage - 0.05}).splitlines()[2:] == [
        "| MAGE | 0.100 ± 0.000 | 0.100 ± 0.000 | 0.200 ± 0.248 |  |",
        "| GRPO | 0.050 ± 0.000 | 0.050 ± 0.000 | 0.150 ± 0.248 | -0.050 ± 0.000 |",
    ]


@pytest.mark.slow
def test_the_command_writes_a_table_and_a_figure_and_repeats_no_run(tmp_path, monkeypatch):
    monkeypatch.setattr(ablations, "ARMS", {n: ablations.ARMS[n] for n in ("mage", "fixed")})
    arguments = [f"--workdir={tmp_path}", "--seeds=2", "--steps=1"]
    ablations.main(arguments)
    assert "One fixed opponent" in (tmp_path / "ablations.md").read_text()
    assert (tmp_path / "ablations.png").read_bytes().startswith(b"\x89PNG")
    before = contents(tmp_path)
    ablations.main(arguments)
    assert contents(tmp_path) == before
