"""Meta-episodes of hundreds to thousands of episodes, through the commands."""

import pytest

import mage_jax
from mage_jax.session.session import open_session
from tests.commands import call, read_lines, train, untimed_metrics


def test_ten_thousand_episodes_give_a_short_table_and_totals():
    flags = ("--config=bandit_tiny", "--policy=greedy")
    flags += ("--config.eval.episodes=10000", "--config.eval.tasks=2")
    result = call("eval", *flags, "--json").json()
    assert [row["episode"] for row in result["rows"]] == list(range(1, 10001))
    (total,) = result["totals"]
    assert total["score"] == pytest.approx(sum(row["score"] for row in result["rows"]))
    table = call("eval", *flags, "--config.eval.episodes=500").succeeded().stdout
    assert len(table.splitlines()) < 40 and "episode 500" in table


def test_the_tiny_model_reads_a_late_heading_in_a_few_tokens():
    config = mage_jax.get_config("kuhn_history")
    config.rollout.episodes, config.eval.tasks = 10_000, 2
    codec = open_session(config, None).codec
    assert [len(codec.encode(f"Episode {number}:\n")) for number in (7, 734, 9734)] == [1, 4, 4]


def test_a_long_run_trains_evaluates_and_reports(tmp_path):
    flags = ("steps=1", "rollout.episodes=120", "rollout.groups=1", "rollout.memory=history")
    train(tmp_path, *flags, "eval.tasks=2", "eval.memory_control=true").succeeded()
    shown = [1, 2, 30, 60, 90, 120]
    (row,) = untimed_metrics(tmp_path)
    assert {name for name in row if name.startswith("score/")} == {
        f"score/episode_{number}" for number in shown
    }
    assert row["logprob_gap"] < 1e-4 and row["memory_dropped_share"] > 0.9
    # Without sharing between the drops, every turn would bring its whole prompt.
    assert row["tokens/packed"] < 0.6 * row["tokens/separate"]

    (evaluation,) = read_lines(tmp_path / "evaluations.jsonl")
    pool = [each for each in evaluation["rows"] if each["opponent"] == "all"]
    assert len(pool) == 120
    assert [each["episode"] for each in pool if each["control"] is not None] == shown[1:]
    call("report", tmp_path).succeeded()
    assert "episode 120" in (tmp_path / "report.html").read_text()
