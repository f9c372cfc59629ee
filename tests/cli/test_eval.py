import json
import os
import shutil
from unittest import mock

import pytest

from mage_jax.session import session
from mage_jax.workdir import storage
from mage_jax.workdir.layout import Workdir
from tests.commands import SMALL, call, contents, read_lines, run, train

ROW = {"opponent", "episode", "n", "score", "stderr", "success", "pass_at_k"}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("eval")
    train(workdir, "eval.every=2").succeeded()
    return workdir


@pytest.fixture(scope="module")
def logged(workdir):
    """The evaluations that training made, by step."""
    return {row.pop("step"): row for row in read_lines(workdir / "evaluations.jsonl")}


def pooled(result):
    return [row for row in result["rows"] if row["opponent"] == "all"]


def test_always_betting_scores_its_exact_value_and_only_json_is_printed():
    result = run("eval", "--config=kuhn_tiny", "--policy=always_bet", "--json").json()
    assert all(row.keys() >= ROW for row in result["rows"])
    assert [(row["episode"], row["stderr"]) for row in pooled(result)] == [(1, 0), (2, 0), (3, 0)]
    assert [row["score"] for row in pooled(result)] == pytest.approx([-7 / 60] * 3)
    assert result["yardsticks"] == {
        "memoryless": pytest.approx([1 / 8] * 3),
        "best_possible": pytest.approx([1 / 8, 73 / 360, 257 / 1080]),
    }


def test_a_scripted_policy_needs_no_model():
    flags = ("--policy=always_bet", "--config.model.source=/no/such/model")
    assert "agent -0.117 -0.117" in " ".join(call("eval", SMALL, *flags).succeeded().stdout.split())


def test_a_scripted_policy_too_sets_jax_up_before_it_looks_for_devices():
    with mock.patch.object(session, "start_up", wraps=session.start_up) as configure:
        call("eval", SMALL, "--policy=always_bet").succeeded()
    configure.assert_called()


def test_the_papers_protocol_counts_the_episodes_played_and_shows_no_yardstick():
    protocol = ("--config.rollout.redeal=false", "--config.rollout.stop_on_success=true")
    result = call("eval", SMALL, "--policy=always_bet", "--json", *protocol).json()
    first, second = pooled(result)
    assert first["n"] == 36 > second["n"] and second["score"] == pytest.approx(-2)
    assert second["pass_at_k"] == pytest.approx(7 / 12) and not result["yardsticks"]


def test_a_checkpoint_scores_as_it_did_in_training_even_while_the_run_goes_on(workdir, logged):
    with storage.locked(Workdir(workdir).root, "a live run"):
        before = contents(workdir)
        assert call("eval", f"--workdir={workdir}", "--json").json() == logged[4]
        assert contents(workdir) == before


def test_an_earlier_checkpoint_and_the_untrained_model_score_as_they_did(workdir, logged):
    assert call("eval", f"--workdir={workdir}", "--step=2", "--json").json() == logged[2]
    assert call("eval", SMALL, "--json").json() == logged[0] != logged[4]


def test_a_run_can_be_scored_against_others_with_a_memory_control(workdir):
    flags = ("--config.eval.opponents=random", "--config.eval.memory_control=true")
    result = call("eval", f"--workdir={workdir}", "--json", *flags).json()
    second = {row["opponent"]: row for row in result["rows"] if row["episode"] == 2}
    assert second["all"]["stderr"] == 0 < second["random"]["stderr"]
    assert all(
        row["gain"] == pytest.approx(row["score"] - row["control"]) for row in second.values()
    )


def test_a_truncated_newest_checkpoint_gives_way_to_the_one_before(workdir, logged, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    for path in (copy / "checkpoints/4/trained").rglob("*"):
        if path.is_file():
            os.truncate(path, 10)
    result = call("eval", f"--workdir={copy}", "--json")
    assert result.json() == logged[2] and "older one" in result.stderr
    assert "checkpoints/4" in call("eval", f"--workdir={copy}", "--step=4").refusal()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--step=3", "It has [2, 4]"),
        ("--config.model.tiny.layers=2", "model.tiny.layers was 1 and is now 2"),
    ],
)
def test_weights_that_the_run_does_not_have_are_refused(workdir, flag, message):
    assert message in call("eval", f"--workdir={workdir}", flag).refusal()


def test_a_run_that_has_not_saved_yet_is_refused(workdir, tmp_path):
    for name in ("config.json", "model.json"):
        shutil.copy(workdir / name, tmp_path)
    assert "no checkpoint yet" in call("eval", f"--workdir={tmp_path}").refusal()


def test_a_run_with_the_users_own_opponent_opens_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "folder.py").write_text(
        "import mage_jax\n"
        "class Folder(mage_jax.Opponent):\n"
        "    def act(self, episode, rng): return 'pass'\n"
    )
    monkeypatch.chdir(tmp_path)
    train("run", "steps=1", "population.opponents=folder.py:Folder=2,aggressive").succeeded()
    (logged,) = read_lines("run/evaluations.jsonl")
    monkeypatch.chdir("run")
    assert {"step": 1} | json.loads(
        call("eval", "--workdir=.", "--json").succeeded().stdout
    ) == logged


def test_a_run_on_a_relative_level_file_opens_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "my lévels.xsb").write_text("#####\n#@$.#\n#####\n")
    monkeypatch.chdir(tmp_path)
    game = ("game.name=sokoban", "game.options.levels=my lévels.xsb", "population.opponents=")
    train("run", "steps=1", "game.options.moves_per_turn=1", "eval.tasks=2", *game).succeeded()
    monkeypatch.chdir(tmp_path.parent)
    rows = call("eval", f"--workdir={tmp_path / 'run'}", "--json").json()["rows"]
    assert rows[0]["n"] == 1  # The file's one level, although two tasks were asked for.


def test_a_run_can_be_scored_under_a_config_for_the_same_model(tmp_path):
    train(tmp_path, "steps=1", "population.opponents=always_bet").succeeded()
    rows = call("eval", SMALL, f"--workdir={tmp_path}", "--json").json()["rows"]
    assert {row["opponent"] for row in rows} == {
        "all",
        "conservative",
        "aggressive",
        "intermediate",
    }
    assert "another model" in call("eval", "--config=kuhn_tiny", f"--workdir={tmp_path}").refusal()
