import collections
import json
import subprocess
import sys

import pytest

from mage_jax.workdir import storage
from tests.commands import call, contents, read_lines, train
from tests.report.made_up import Page, make_run, meta_episode, write_transcripts

ADAPTATION = "Score by episode"


def test_a_real_run_and_its_league_are_reported_as_they_were_recorded(tmp_path, monkeypatch):
    workdir = tmp_path / "run"
    train(workdir, "steps=2", "population.opponents=aggressive").succeeded()
    league = ("league", f"--workdir={workdir}", "--tasks=2", "--json")
    agent, opponent = call(*league).json()["members"]
    page = Page(workdir)

    rows = read_lines(workdir / "evaluations.jsonl")[-1]["rows"]
    scores = [row["score"] for row in rows if row["opponent"] == "all"]
    assert page.traces(ADAPTATION)["agent"]["y"] == pytest.approx(scores, rel=1e-5)
    losses = [row["loss"] for row in read_lines(workdir / "metrics.jsonl")]
    assert page.traces("Loss")["run"]["y"] == pytest.approx(losses, rel=1e-5)
    files = sorted(workdir.glob("transcripts/*"), reverse=True)
    assert page.meta_episodes() == [meta for path in files for meta in read_lines(path)]
    assert f"agent {agent['rating']:+.3f}".replace("-", "−") in page.text("league")
    assert f"{opponent['exploitability']:.3f}" in page.text("league")

    def read_only(*_):
        raise PermissionError

    monkeypatch.setattr(storage, "write", read_only)
    assert call(*league).json()["members"] == [agent, opponent]


def test_one_run_shows_its_own_errors_its_control_and_the_yardsticks(tmp_path):
    page = Page(make_run(tmp_path / "run", {0: (0, 0), 4: (0.1, 0.2)}))
    traces = page.traces(f"{ADAPTATION}, after step 4")
    assert {name: trace["y"] for name, trace in traces.items()} == {
        "agent": [0.1, 0.2],
        "with unrelated memory": [0.1],
        "best without memory": [0.125, 0.125],
        "best possible": [0.125, 0.25],
    }
    assert traces["agent"]["error_y"]["array"] == [0.02, 0.02]
    assert page.traces("Evaluated score")["episode 2"]["y"] == [0, 0.2]
    assert "aggressive 30% +1.100 ± 0.020 +1.200 ± 0.020 – 50% 75%" in page.text("opponents")
    assert "random held out −0.900" in page.text("opponents")


def test_seeds_are_averaged_at_a_shared_step_and_other_differences_are_named(tmp_path):
    first = make_run(tmp_path / "a", {2: (0, 0.1), 4: (9, 9)}, [{"loss": 1}], seed=0)
    second = make_run(tmp_path / "b", {2: (0, 0.3)}, [{"loss": 3}], seed=1, checkpoint__every=7)
    other = make_run(tmp_path / "c", {4: (0.5, 0.5)}, credit__objective="cumulative")
    page = Page(first, second, other, first)
    traces = page.traces(ADAPTATION)
    assert traces["objective=differential (step 2)"]["y"] == [0, 0.2]
    assert traces["objective=differential (step 2)"]["error_y"]["array"] == pytest.approx([0, 0.1])
    assert traces["objective=cumulative (step 4)"]["y"] == [0.5, 0.5]
    loss = page.traces("Loss")
    assert (loss["objective=differential"]["y"], loss["band"]["y"]) == ([2], [3, 1])
    assert page.text("config").startswith(
        "Config Run steps done seed credit.objective checkpoint.every"
        " a 1 of 4 0 differential 2 b 1 of 4 1 differential 7 c 0 of 4 0 cumulative 2"
    )


def test_a_repeated_seed_is_not_averaged_and_like_names_are_told_apart(tmp_path):
    runs = [make_run(tmp_path / name / "run", {4: (n, n)}) for n, name in enumerate("ab")]
    traces = Page(*runs).traces(ADAPTATION)
    assert (traces["a/run"]["y"], traces["b/run"]["y"]) == ([0, 0], [1, 1])


def test_a_long_run_is_thinned_without_hiding_a_spike(tmp_path):
    rows = [
        {"score/episode_1": n % 2, "grad_norm": 1, "invalid_share": 0, "speed/mfu": None}
        | {f"opponent/snapshot:{n}": 1, f"opponent/snapshot:{n + 1}": 0}
        for n in range(3000)
    ]
    rows[1234]["grad_norm"], rows[77]["grad_norm"] = 50, None
    page = Page(make_run(tmp_path / "run", metrics=rows))
    norms = page.traces("Gradient norm")["run"]["y"]
    assert len(norms) == 300 and max(norms) == 50
    assert page.traces("Training score")["episode 1"]["y"] == [0.5] * 30
    against = page.traces("Training score against")
    assert list(against) == ["snapshots"] and set(against["snapshots"]["y"]) == {0.5}
    assert "Zero at every step: share of invalid responses." in page.text("health")
    assert page.traces(ADAPTATION)["agent (in training, not evaluated yet)"]["y"] == [0.5]


def test_a_run_that_has_only_begun_says_what_is_missing(tmp_path):
    page = Page(make_run(tmp_path / "run"))
    assert "No step has finished" in page.text("training")
    assert "Nothing has been evaluated" in page.text("opponents")
    assert "mage-jax league" in page.text("league") and "There are none" in page.text("transcripts")


def test_broken_lines_are_skipped_with_a_warning(tmp_path):
    run = make_run(tmp_path / "run", {4: (0, 1)}, [{"loss": 1}])
    write_transcripts(run, [meta_episode()])
    for path in [*run.rglob("*.jsonl"), run / "league.json"]:
        with path.open("a") as file:
            file.write('{"step": 5, "gro')
    page = Page(run)
    assert page.result.stderr.count("Skipping") == 4
    assert len(page.meta_episodes()) == 1 and "all 1 meta-episode " in page.text("transcripts")


def test_too_many_transcripts_are_cut_to_a_fair_draw_of_whole_groups(tmp_path, monkeypatch):
    run = make_run(tmp_path / "run")
    metas = [
        meta_episode(step, group, "early" if group < 20 else "late", response="x" * step)
        for step in range(1, 11)
        for group in range(40)
        for _ in range(4)
    ]
    write_transcripts(run, metas)
    monkeypatch.setattr("mage_jax.report.page._CHUNK_BYTES", 1)
    monkeypatch.setattr("mage_jax.report.page.MOST_BYTES", 40_000)
    page = Page(run)
    kept = page.meta_episodes()
    assert 0 < len(kept) < 800 and f"holds {len(kept)} of the 1,600" in page.text("transcripts")
    assert set(collections.Counter((meta["step"], meta["group"]) for meta in kept).values()) == {4}
    assert {meta["step"] for meta in kept} == set(range(1, 11))
    assert sum(meta["opponent"] == "late" for meta in kept) > len(kept) / 4


def test_the_page_goes_to_a_default_place_and_replaces_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one, other = make_run(tmp_path / "one"), make_run(tmp_path / "other", seed=1)
    for _ in range(2):
        assert call("report", "one").succeeded().stdout == f"{one / 'report.html'}\n"
    assert call("report", one, other).succeeded().stdout == f"{tmp_path / 'report.html'}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "not an earlier report"),
        (["run", "--to=run/config.json"], "not an earlier report"),
        (["run", "--to=run"], "not an earlier report"),
        (["run", "--to=run/config.json/page.html"], "Cannot write"),
        (["run", "--to=table.csv"], "not a .csv file"),
        (["run", "--to=page.html.PDF"], "not a .PDF file"),
        (["run", "missing"], "There is no run"),
        ([], "WORKDIR"),
    ],
)
def test_a_mistake_is_refused_and_touches_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (make_run(tmp_path / "run") / "report.html").write_text("<!doctype html>\n" + "Mine. " * 50)
    before = contents(tmp_path)
    assert message in call("report", *arguments).refusal()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["page", "page.HTM", "rate_0.5"])
def test_a_name_that_says_no_other_kind_of_file_is_taken(tmp_path, name):
    call("report", make_run(tmp_path / "run"), f"--to={tmp_path / name}").succeeded()
    assert (tmp_path / name).read_text().startswith("<!doctype html>")


def test_it_imports_no_jax(tmp_path):
    script = "import json, sys; from mage_jax.cli import main; status = main.run(sys.argv[1:]);"
    script += "print(json.dumps([status, 'jax' in sys.modules]))"
    command = [sys.executable, "-c", script, "report", make_run(tmp_path / "run")]
    assert json.loads(subprocess.check_output(command).splitlines()[-1]) == [0, False]
