import itertools
import re
from pathlib import Path

import jax
import pytest

import mage_jax
from mage_jax.games.kuhn import Kuhn
from mage_jax.games.registry import load_opponent
from mage_jax.sampling.scheduler import Scheduler
from mage_jax.tokens.codec import Codec
from mage_jax.workdir.layout import Workdir
from tests import commands

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    first = jax.devices()[:1]
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda *_: first)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("api")
    commands.train(workdir, "eval.every=2").succeeded()
    return workdir


def test_the_page_lists_exactly_the_public_names():
    rows = PAGE.partition("\n## ")[0].split("\n| `")[1:]
    listed = [name for row in rows for name in re.findall(r"(?:^|, `)(\w+)", row.split(" | ")[0])]
    assert sorted(listed) == sorted(mage_jax.__all__)


@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_examples_run(small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    if small:  # The shared small run has its programs compiled already.
        script = script.replace('"kuhn_tiny"', repr(commands.__file__))
    names = {"__name__": "examples"}
    exec(script, names)
    assert "random" in {row.opponent for row in names["evaluation"].rows}
    assert names["scripted"].yardsticks.memoryless[0] == pytest.approx(1 / 8)
    assert [type(entry.note) for entry in names["memory"]] == [str if small else type(None)] * 3
    assert f"# {capsys.readouterr().out.splitlines()[-1]}\n" in PAGE


@pytest.mark.parametrize("step", [None, 2])
def test_a_loaded_agent_earns_exactly_what_evaluation_found(workdir, step):
    agent, scores = mage_jax.load_agent(workdir, step), []
    opponent = load_opponent(agent.game, "aggressive")

    def play(deal, seat, memory):
        episode = agent.game.start(deal, held_out=True)
        while (mover := episode.to_move()) is not None:
            view = episode.view(seat)
            episode.play(agent.act(view, memory) if mover == seat else opponent.act(episode, None))
        return episode

    for seat, first in itertools.product(range(2), range(6)):
        memory = agent.remember(play(first, seat, ()).view(seat))
        scores += [play(second, seat, memory).outcome(seat).score for second in range(6)]
    logged = {row["step"]: row for row in commands.read_lines(workdir / "evaluations.jsonl")}
    found = {(row["opponent"], row["episode"]): row["score"] for row in logged[step or 4]["rows"]}
    assert sum(scores) / len(scores) == pytest.approx(found["aggressive", 2])


def test_the_agent_is_prompted_with_its_memory_as_in_training(workdir, monkeypatch):
    agent, asked, complete = mage_jax.load_agent(workdir), [], Scheduler.complete
    monkeypatch.setattr(
        Scheduler, "complete", lambda s, each: asked.extend(each) or complete(s, each)
    )
    episode = agent.game.start(0, held_out=True)
    opening = episode.view(0)
    episode.play("bet")
    episode.play("pass")
    memory = agent.remember(episode.view(0))
    assert agent.act(opening, memory) in opening.actions
    prompt = Codec(Workdir(workdir).read_spec().chat).decode(asked[-1].prompt)
    assert f"You win 1.\nYour note: {memory[0].note}\nEpisode 2:\n{opening.events[0]}" in prompt


def test_mistakes_raise_user_errors(workdir, tmp_path):
    with pytest.raises(mage_jax.UserError, match="no run"):
        mage_jax.load_agent(tmp_path)
    with pytest.raises(mage_jax.UserError, match="step 3"):
        mage_jax.load_agent(workdir, step=3)
    with pytest.raises(mage_jax.UserError, match="seat to move"):
        mage_jax.load_agent(workdir).act(Kuhn().start(0, True).view(1))
