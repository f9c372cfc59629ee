"""`mage-jax compare`, on runs whose scores are made up."""

import csv
import json

import pytest
import scipy.stats

from mage_jax.config.validation import freeze
from mage_jax.report.comparison import difference
from mage_jax.workdir.layout import Workdir
from tests.commands import call

SCORES = {"none": [0.25, 0.31, 0.22], "history": [0.71, 0.80, 0.66], "both": [0.9, 0.1, 0.3]}


def make_run(folder, memory, seed, score):
    Workdir(folder).write_settings(freeze({"seed": seed, "rollout": {"memory": memory}}))
    rows = [
        {"opponent": "all", "episode": episode, "n": 4, "score": value, "turn_tokens": 10 * episode}
        for episode, value in ((1, 0.2), (2, score))
    ]
    (folder / "evaluations.jsonl").write_text(json.dumps({"step": 5, "rows": rows}) + "\n")


@pytest.fixture
def runs(tmp_path):
    for memory, scores in SCORES.items():
        for seed, score in enumerate(scores):
            make_run(tmp_path / f"runs/rollout.memory={memory},seed={seed}", memory, seed, score)
    return tmp_path / "runs"


def as_bounds(interval):
    return pytest.approx(
        (interval["mean"] - interval["margin"], interval["mean"] + interval["margin"])
    )


def test_the_intervals_equal_scipys_and_the_verdicts_follow_them(runs):
    table = call("compare", runs, "--json", "--baseline=none").json()
    rows = {row["variant"].removeprefix("rollout.memory="): row for row in table["rows"]}
    for name, row in rows.items():
        alone = scipy.stats.ttest_1samp(SCORES[name], 0).confidence_interval()
        assert tuple(alone) == as_bounds(row["columns"]["episode 2"])
        if name != "none":
            paired = scipy.stats.ttest_rel(SCORES[name], SCORES["none"]).confidence_interval()
            assert tuple(paired) == as_bounds(row["difference"])
    verdicts = {name: row["verdict"] for name, row in rows.items()}
    assert verdicts == {"none": "", "history": "better", "both": "cannot be told apart"}
    assert rows["none"]["columns"]["tokens a turn"]["mean"] == 15
    assert rows["none"]["columns"]["mean"]["mean"] == pytest.approx(0.23)


def test_other_seeds_get_welchs_interval_and_one_seed_gets_none():
    ours, theirs = {0: 1.0, 1: 2.0, 2: 4.0}, {5: 0.5, 6: 0.7}
    welch = scipy.stats.ttest_ind([*ours.values()], [*theirs.values()], equal_var=False)
    assert tuple(welch.confidence_interval()) == as_bounds(vars(difference(ours, theirs)))
    assert difference(ours, {0: 1.0}).margin is None


def test_a_label_stays_text_in_every_form(tmp_path):
    label = "=A1|$_%&"
    for name, memory in ((label, "none"), ("plain=1", "history")):
        make_run(tmp_path / "runs" / name, memory, 0, 0.5)
    files = [f"--{form}={tmp_path / form}" for form in ("csv", "markdown", "latex")]
    call("compare", tmp_path / "runs", *files).succeeded()
    assert next(csv.DictReader((tmp_path / "csv").open()))["variant"] == "'=A1|$_%&"
    assert r"| =A1\|\$\_%\& | 1 |" in (tmp_path / "markdown").read_text()
    assert r"=A1\textbar{}\$\_\%\& & 1 &" in (tmp_path / "latex").read_text()


def test_it_replaces_its_own_table_and_no_other_file_and_names_what_it_leaves_out(runs, tmp_path):
    (runs / "rollout.memory=both,seed=2/evaluations.jsonl").unlink()
    for _ in range(2):
        call("compare", runs, f"--markdown={tmp_path}/table.md").succeeded()
    assert "Not evaluated yet: rollout.memory=both,seed=2" in (tmp_path / "table.md").read_text()
    (tmp_path / "data.csv").write_text("customer,text\n")
    assert "not an earlier table" in call("compare", runs, f"--csv={tmp_path}/data.csv").refusal()
    assert "must pick one" in call("compare", runs, "--baseline=memory").refusal()
    assert "from 1 to 2" in call("compare", runs, "--measure=3").refusal()
