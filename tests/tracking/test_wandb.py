"""The real W&B client, offline."""

import json
import os
import sys

import pytest

from tests.commands import read_lines, train


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    offline = {"MODE": "offline", "ERROR_REPORTING": "false"}
    no_probes = dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META"), "true")
    folders = dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path / "home"))
    for name, value in (offline | no_probes | folders).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def records(path):
    """The records of an offline run: LevelDB's log format, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_a_resumed_run_logs_its_metrics_and_scores_to_the_same_wandb_run(wandb, tmp_path):
    workdir, logs = tmp_path / "run", []
    for steps in (1, 2):
        train(workdir, f"steps={steps}", "wandb.project=poker").succeeded()
        logs += set(workdir.glob("wandb/offline-run-*/*.wandb")) - set(logs)
    logged = [record for path in logs for record in records(path)]

    runs = [record.run for record in logged if record.HasField("run")]
    assert len(logs) == 2 and len({run.run_id for run in runs}) == 1
    assert {(run.project, run.display_name) for run in runs} == {("poker", "run")}
    assert values(runs[0].config.update)["rollout"]["group_size"] == 4
    rows = [values(record.history.item) for record in logged if record.HasField("history")]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == [
        (row["step"], row["loss"]) for row in read_lines(workdir / "metrics.jsonl")
    ]
    assert [(row["step"], row["eval/all/episode_1"]) for row in rows if "loss" not in row] == [
        (row["step"], row["rows"][0]["score"]) for row in read_lines(workdir / "evaluations.jsonl")
    ]


def test_a_project_that_wandb_rejects_is_a_users_mistake(wandb, tmp_path):
    assert "Cannot start Weights & Biases" in train(tmp_path / "run", "wandb.project=a/b").refusal()


def test_the_package_is_needed_only_with_a_project(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "'wandb' extra" in train(tmp_path, "steps=1", "wandb.project=poker").refusal()
    train(tmp_path, "steps=1").succeeded()
    assert not list(tmp_path.glob("wandb*"))
