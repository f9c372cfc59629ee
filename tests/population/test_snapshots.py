"""Runs in which the agent's past selves, and models from elsewhere, are opponents."""

import contextlib
import logging
import shutil

import jax
import numpy as np
import pytest

from mage_jax import training
from mage_jax.session.weights import Policies
from tests.commands import (
    SMALL,
    Process,
    assert_same_run,
    call,
    checkpoint_steps,
    contents,
    host_flags,
    read_lines,
    train,
    untimed_metrics,
)

LEAGUE = (
    *("steps=6", "population.opponents=conservative=1,snapshots=2,mirror=1"),
    *("population.snapshot_every=1", "population.capacity=3", "population.active_snapshots=2"),
    *("population.matchmaking=prioritised", "eval.every=3"),
)


@pytest.fixture(scope="module")
def league(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("league")
    train(workdir, *LEAGUE).succeeded()
    return workdir


@pytest.fixture
def copy(league, tmp_path):
    return shutil.copytree(league, tmp_path / "copy")


def snapshot_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "population").iterdir())


def test_each_snapshot_is_an_opponent_and_only_the_agent_is_trained(league):
    for row in untimed_metrics(league):
        met = [name for name in row if name.startswith("opponent/snapshot:")]
        assert 1 <= len(met) <= 2 and "opponent/mirror" in row
        assert row["logprob_gap"] < 1e-4  # A snapshot's tokens would have other probabilities.
    for meta in read_lines(league / "transcripts" / "step_000006_host_000.jsonl"):
        assert sum(turn["kind"] == "reflect" for turn in meta["turns"]) == 1


def test_training_scores_a_named_snapshot_while_it_is_in_the_population(tmp_path):
    train(tmp_path, *LEAGUE, "steps=2", "eval.every=1", "eval.opponents=snapshot:1").succeeded()
    evaluations = read_lines(tmp_path / "evaluations.jsonl")
    met = [any(row["opponent"] == "snapshot:1" for row in each["rows"]) for each in evaluations]
    assert met == [False, False, True]
    call("report", str(tmp_path)).succeeded()


def test_a_league_resumes_exactly_when_snapshots_are_ahead_of_the_checkpoint(league, copy):
    assert checkpoint_steps(copy) == [4, 6] and 5 in snapshot_steps(copy)
    shutil.rmtree(copy / "checkpoints" / "6")
    train(copy, *LEAGUE).succeeded()
    assert_same_run(copy, league)


@pytest.mark.parametrize("opponents", ["snapshots", "snapshots=3,conservative=1"])
def test_a_run_that_turns_to_snapshots_between_their_times_takes_one_then(tmp_path, opponents):
    train(tmp_path, "steps=1").succeeded()
    flags = ("steps=2", "population.snapshot_every=5", f"population.opponents={opponents}")
    train(tmp_path, *flags).succeeded()
    assert snapshot_steps(tmp_path) == [1] and "opponent/snapshot:1" in untimed_metrics(tmp_path)[1]


def test_snapshots_that_no_checkpoint_names_are_deleted(copy):
    train(copy, *LEAGUE, "steps=12", "checkpoint.keep=1").succeeded()
    assert len(snapshot_steps(copy)) <= 5 and {0, 11} < set(snapshot_steps(copy))
    assert len(call("league", f"--workdir={copy}", "--tasks=2", "--json").json()["members"]) == 5


def test_a_snapshot_plays_as_the_policy_did_when_it_was_taken(league):
    then = read_lines(league / "evaluations.jsonl")[1]
    assert then.pop("step") == 3 and 3 not in checkpoint_steps(league)
    assert call("eval", f"--workdir={league}", "--step=3", "--json").json() == then


def test_snapshots_hold_the_agents_weights_load_once_and_compile_nothing(
    tmp_path, monkeypatch, caplog
):
    seen, load, take_step = [], Policies.load, training.take_step

    def spy(self, contestants, trained):
        seen.append(load(self, contestants, trained))
        return seen[-1]

    def watched(run):
        with jax.log_compiles(run.step >= 2):
            return take_step(run)

    monkeypatch.setattr(Policies, "load", spy)
    monkeypatch.setattr(training, "take_step", watched)
    with caplog.at_level(logging.WARNING):
        train(tmp_path, *LEAGUE, "population.snapshot_every=2", "eval.every=0").succeeded()
    steps = [policies for policies in seen if "mirror" in policies]
    assert "snapshot:4" in steps[4] and "Compiling" not in caplog.text
    assert max(map(len, steps)) == 4
    assert steps[5]["snapshot:4"] is steps[4]["snapshot:4"]
    jax.tree.map(np.testing.assert_array_equal, steps[5]["snapshot:4"], steps[4]["agent"])


def test_the_league_table_is_antisymmetric_and_has_exact_exploitability(copy):
    table = call("league", f"--workdir={copy}", "--tasks=8", "--json").json()
    members = {member["name"]: member for member in table["members"]}
    assert list(members) == ["agent", "snapshot:5", "snapshot:2", "snapshot:0", "conservative"]
    cross = np.array(table["cross_play"])
    np.testing.assert_array_equal(cross, -cross.T)
    assert [each["rating"] for each in members.values()] == pytest.approx(cross.mean(axis=1))
    assert members["conservative"]["exploitability"] == pytest.approx(1 / 4)
    # The untrained model is close to uniform, whose exploitability is 11/24.
    assert members["snapshot:0"]["exploitability"] == pytest.approx(11 / 24, abs=0.08)
    assert members["snapshot:0"]["exploitability"] != members["agent"]["exploitability"]


def test_another_runs_snapshot_and_an_exported_model_play_like_our_own(league, tmp_path):
    call("export", f"--workdir={league}", "--step=3", f"--to={tmp_path / 'model'}").succeeded()
    names = ["snapshot:3", f"run:{league}@3", f"model:{tmp_path / 'model'}", "snapshot:0"]
    flag = f"--config.eval.opponents={','.join(names)}"
    rows = call("eval", f"--workdir={league}", flag, "--json").json()["seat_rows"]
    own, run, model, first = ([r["score"] for r in rows if r["opponent"] == name] for name in names)
    assert own == run == model != first


def test_an_incompatible_opponent_is_named_before_anything_is_written(league, tmp_path):
    flags = (f"population.opponents=run:{league}", "model.tiny.width=16")
    message = train(tmp_path / "run", *flags).refusal()
    assert f"run:{league}" in message and "width is 32" in message
    assert not (tmp_path / "run").exists()


def test_a_missing_or_damaged_snapshot_is_named_and_the_rest_left_whole(copy):
    folder = copy / "population" / "2"
    for path in folder.glob("trained/**/d/*"):
        path.write_bytes(b"")
    assert str(folder) in call("league", f"--workdir={copy}").refusal()
    shutil.rmtree(folder)
    before = contents(copy / "checkpoints"), contents(copy / "population")
    assert str(folder) in train(copy, *LEAGUE, "steps=8").refusal()
    assert (contents(copy / "checkpoints"), contents(copy / "population")) == before


@pytest.mark.slow
def test_a_league_trains_on_two_hosts_and_opens_on_one(tmp_path):
    flags = ("train", SMALL, f"--workdir={tmp_path}", *(f"--config.{flag}" for flag in LEAGUE))
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(Process(*flags, *each, devices=2)) for each in host_flags(2)]
        for host in hosts:
            host.result().succeeded()
    assert max(row["logprob_gap"] for row in untimed_metrics(tmp_path)) < 1e-4
    assert (
        len(call("league", f"--workdir={tmp_path}", "--tasks=2", "--json").json()["members"]) == 5
    )
