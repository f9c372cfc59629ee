"""A mistake exits 2 with one message and writes nothing. A failure exits 1 and says what failed."""

import json
import os
import shutil
import signal
from pathlib import Path

import jax
import pytest

from mage_jax.devices import hosts
from mage_jax.learning.learner import Learner
from mage_jax.workdir import storage
from mage_jax.workdir.layout import Workdir
from tests.commands import SMALL, call, contents, is_running, read_lines, run, train

TOYS = Path(__file__).parents[1] / "rollout/toys.py"


@pytest.fixture
def nothing_happens(tmp_path, monkeypatch):
    """Fails the test if anything is compiled, written or joined."""
    monkeypatch.chdir(tmp_path)
    for name in ("join", "join_tpu_pod"):
        monkeypatch.setattr(hosts, name, lambda *_: pytest.fail("It tried to join other hosts."))
    compiled = []

    def listen(event, _, **details):
        if "compile" in event:
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert contents(tmp_path) == {} and compiled == []


@pytest.mark.usefixtures("nothing_happens")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=kuhn_tini", "Unknown preset 'kuhn_tini'. Did you mean 'kuhn_tiny'?"),
        ("--config=paper", "paper:"),
        ("--config=paper:chess", "'chess'"),
        ("--config=missing.py", "no config file at 'missing.py'"),
        ("--config=configs/kuhn_tiny", "'configs/kuhn_tiny'"),
        ("--config.rollout.group_sise=2", "Did you mean 'rollout.group_size'?"),
        ("--config.rollout.redeal False", "--config.rollout.redeal=VALUE"),
        ("--config.steps=3 4", "arguments: 4"),
        ("--steps=3", "--steps=3"),
        ("--config.steps=-1", "steps must be at least 0"),
        ("--config.game.name=khun", "Unknown game 'khun'. Did you mean 'kuhn'?"),
        ("--config.game.name=missing.py:Game", "Cannot import"),
        ("--config.game.options.cards=4", "'cards'"),
        ("--config.population.opponents=agressive", "Did you mean 'aggressive'?"),
        ("--config.population.opponents=none", "'none'"),
        ("--config.population.opponents=random=0", "positive weight"),
        ("--config.eval.opponents=equilibrum", "Did you mean 'equilibrium'?"),
        ("--config.eval.opponents=none", "'none'"),
        ("--config.game.name=minesweeper", "has no opponent"),
        ("--config.model.source=./missing", "no model folder at './missing'"),
        ("--config.model.source=.", "config.json"),
        ("--config.model.tiny.heads=3", "model.tiny.width"),
        ("--config.rollout.prompt_tokens=5", "rollout.prompt_tokens is 5"),
        ("--config.rollout.response_tokens=1", "rollout.response_tokens is 1"),
        ("--config.rollout.constrained=false", "rollout.response_tokens is 4"),
        ("--config.learner.row_tokens=20", "learner.row_tokens is 20"),
        ("--config.sampler.cache_tokens=20", "sampler.cache_tokens is 20"),
        ("--config.mesh.tensor=2", "mesh.tensor"),
        ("--workdir=", "work directory"),
        ("--workdir=runs/lr[1]", "a path that holds '['"),
        ("--hosts=2", "--coordinator"),
        ("--coordinator=127.0.0.1:1 --hosts=2 --host-id=2", "--host-id"),
        ("--coordinator=127.0.0.1 --hosts=2 --host-id=0", "ADDRESS:PORT"),
    ],
)
def test_a_mistake_in_train_is_refused_before_anything_happens(flags, message):
    assert message in call("train", SMALL, "--workdir=run", *flags.split()).refusal()


@pytest.mark.usefixtures("nothing_happens")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "COMMAND"),
        ("trian", "'trian'"),
        ("train", "--workdir"),
        ("eval", "a --workdir, a --config or both"),
        ("eval --workdir=missing", "There is no run in"),
        ("eval --config=kuhn_tiny --policy=alway_bet", "Did you mean 'always_bet'?"),
        ("eval --config=kuhn_tiny --policy=none", "'none'"),
        ("eval --config=kuhn_tiny --step=3", "work directory"),
    ],
)
def test_a_mistake_in_the_command_is_refused_before_anything_happens(command, message):
    assert message in call(*command.split()).refusal()


def test_the_real_process_exits_2_with_one_line(tmp_path):
    result = run("train", "--workdir=run", "--config.game.name=khun", cwd=tmp_path)
    assert result.stderr == f"mage-jax: {result.refusal()}\n" and contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "Chapter 1", "something other than a run"),
        ("config.json", '{"model_type": "llama"}', "something other than a run"),
        ("config.json", "[1]", "must hold a JSON object"),
        ("config.json", '{"format": 1, "conf', "Cannot read"),
        ("config.json", '{"format": 3, "layout": "new"}', "has format 3"),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in train(tmp_path).refusal()
    call("eval", f"--workdir={tmp_path}").refusal()
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


def test_a_file_is_no_work_directory_and_holds_none(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "is a file" in train(tmp_path / "notes").refusal()
    assert "Cannot write to" in train(tmp_path / "notes/run").refusal()
    assert contents(tmp_path) == {tmp_path / "notes": b"mine"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("errors")
    train(workdir, "steps=1").succeeded()
    return workdir


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_second_run_on_a_folder_in_use_changes_nothing(workdir):
    with storage.locked(Workdir(workdir).root, "a live run"):
        before = contents(workdir)
        assert "Another run is using" in train(workdir).refusal()
        assert contents(workdir) == before


def test_a_resume_with_another_model_names_the_field_and_changes_nothing(workdir):
    before = contents(workdir)
    assert (
        "model.tiny.width was 32 and is now 64" in train(workdir, "model.tiny.width=64").refusal()
    )
    assert contents(workdir) == before


def test_a_newer_format_is_refused_by_every_command(workdir):
    stored = json.loads((workdir / "config.json").read_text())
    (workdir / "config.json").write_text(json.dumps(stored | {"format": stored["format"] + 1}))
    before = contents(workdir)
    for command in ("train", "eval", "league"):
        assert "Upgrade" in call(command, f"--workdir={workdir}").refusal()
    assert contents(workdir) == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "ZeroDivisionError: the ladder broke"), ("hang", "silent"), ("die", "died")],
)
def test_a_broken_game_ends_the_run_unscored_and_leaves_no_process(tmp_path, fault, message):
    options = {"fault": fault, "pid_file": str(tmp_path / "pid")}
    game = (f"game.name={TOYS}:Faulty", f"game.options={options}", "population.opponents=")
    timeout = ["game.timeout=3"] * (fault == "hang")
    result = train(tmp_path / "run", *game, *timeout, "rollout.memory=none")
    assert result.status == 1 and message in result.stderr
    assert read_lines(tmp_path / "run/metrics.jsonl") == []
    if (tmp_path / "pid").exists():
        assert not is_running(int((tmp_path / "pid").read_text()))


def test_running_out_of_device_memory_says_what_to_change(workdir, monkeypatch):
    def exhaust(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nA long report")

    monkeypatch.setattr(Learner, "learn", exhaust)
    result = train(workdir)
    assert result.status == 1 and "learner.remat" in result.stderr
    assert "Traceback" not in result.stderr and "A long report" not in result.stderr


def test_a_second_ctrl_c_ends_the_run_at_once(workdir, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)

    def interrupt_twice(*_):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
        pytest.fail("The run went on.")

    monkeypatch.setattr(Learner, "learn", interrupt_twice)
    assert train(workdir).status == 130
    assert signal.getsignal(signal.SIGINT) is handler
