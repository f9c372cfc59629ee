"""What was written against a release goes on working.

`programs/` and `surface.json` are as they stood at commit e631623. Add to them; never edit them.
"""

import inspect
import json
import operator
import re
from pathlib import Path

import pytest

import mage_jax
from mage_jax.config.validation import flatten
from mage_jax.games.registry import load_game
from tests import commands

PROGRAMS = Path(__file__).with_name("programs")
SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())
SHORT = ("steps=1", "rollout.groups=2", "eval.tasks=2", "eval.memory_control=false")
TUNED = {
    *("rollout.groups", "rollout.group_size", "sampler.rows", "sampler.prefill_tokens"),
    *("optimizer.learning_rate", "optimizer.decay_steps", "optimizer.final_rate_share"),
    *("loss.entropy_weight", "loss.final_entropy_share", "loss.text_entropy_share"),
    *("learner.rows_per_device", "learner.logit_chunk"),
    "checkpoint.every",
}


def stored_fields(config):
    return flatten(json.loads(json.dumps(config.to_dict())))


def test_every_name_is_still_public():
    assert set(SURFACE["names"]) <= set(mage_jax.__all__)


@pytest.mark.parametrize(("name", "released"), SURFACE["arguments"].items())
def test_arguments_keep_their_names_and_order_and_new_ones_are_optional(name, released):
    parameters = inspect.signature(operator.attrgetter(name)(mage_jax)).parameters
    now = [each for each in parameters.values() if each.name != "self"]
    assert [each.name for each in now[: len(released)]] == released
    assert all(each.default is not each.empty for each in now[len(released) :])


@pytest.mark.parametrize(("command", "flags"), SURFACE["flags"].items())
def test_every_flag_still_exists(command, flags, capsys):
    with pytest.raises(SystemExit):
        commands.main.run([command, "--help"])
    assert set(flags) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


def test_every_config_field_keeps_its_default():
    now = stored_fields(mage_jax.default_config())
    assert {name: now[name] for name in SURFACE["defaults"]} == SURFACE["defaults"]


@pytest.mark.parametrize("preset", SURFACE["presets"])
def test_every_preset_keeps_its_values(preset):
    released = SURFACE["defaults"] | SURFACE["presets"][preset]
    if preset == "kuhn_tiny":  # The default may be tuned, but it stays the same experiment.
        released = {name: value for name, value in released.items() if name not in TUNED}
    now = stored_fields(mage_jax.get_config(preset))
    assert {name: now[name] for name in released} == released


def test_kuhn_tinys_released_values_are_one_field_away():
    released = SURFACE["defaults"] | SURFACE["presets"]["kuhn_tiny"]
    now = stored_fields(mage_jax.get_config("kuhn_history")) | {"rollout.memory": "both"}
    assert {name: now[name] for name in released} == released


@pytest.mark.parametrize("preset", ["kuhn_league", "tictactoe_tiny"])
def test_a_copied_preset_still_means_the_same(preset):
    copy = mage_jax.get_config(str(PROGRAMS / f"{preset}.py"))
    assert stored_fields(copy) == stored_fields(mage_jax.get_config(preset))


def test_a_copied_preset_trains(tmp_path):
    flags = (f"--config={PROGRAMS}/kuhn_league.py", *(f"--config.{flag}" for flag in SHORT))
    commands.call("train", *flags, f"--workdir={tmp_path}").succeeded()
    assert commands.checkpoint_steps(tmp_path) == [1]


def test_the_example_game_conforms_and_trains(tmp_path):
    game, statue = (f"{PROGRAMS}/penalties.py:{name}" for name in ("Penalties", "Statue"))
    mage_jax.check_game(load_game(game, {}), ["left", statue])
    opponents = f"population.opponents=left,{statue}"
    commands.train(tmp_path, f"game.name={game}", opponents, *SHORT).succeeded()
    assert f"opponent/{statue}" in commands.untimed_metrics(tmp_path)[0]


@pytest.mark.slow
def test_the_api_pages_examples_run(tmp_path, monkeypatch, capsys):
    page = (PROGRAMS / "api_page.txt").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "examples"}
    with commands.only_devices(1):
        exec(script, names)
    assert "random" in {row.opponent for row in names["evaluation"].rows}
    assert names["scripted"].yardsticks.memoryless[0] == pytest.approx(1 / 8)
    assert [type(entry.note) for entry in names["memory"]] == [str] * 3
    assert capsys.readouterr().out.endswith("Did you mean 'kuhn'?\n")
