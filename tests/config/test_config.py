import ast
import dataclasses
import json
from pathlib import Path

import pytest

import mage_jax
from mage_jax import UserError, default_config, get_config
from mage_jax.config.inputs import override
from mage_jax.config.settings import Settings
from mage_jax.config.validation import fields, freeze, to_config

PACKAGE = Path(mage_jax.__file__).parent
PAPER_GAMES = ("kuhn", "tictactoe", "sokoban", "minesweeper", "alfworld", "webshop")
PRESETS = sorted(path.stem for path in (PACKAGE.parent / "configs").glob("[!_]*.py"))
HEAD = "from mage_jax import default_config\n\ndef get_config():\n    config = default_config()\n"


def overridden(name, text):
    value = freeze(override(default_config(), {name: text}))
    for part in name.split("."):
        value = value[part] if isinstance(value, dict) else getattr(value, part)
    return value


def config_file(folder, line="config.steps = 7"):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(f"{HEAD}    {line}\n    return config\n")
    return str(folder / "mine.py")


@pytest.mark.parametrize(
    "name", [*(name for name in PRESETS if name != "paper"), *(f"paper:{g}" for g in PAPER_GAMES)]
)
def test_every_preset_freezes_and_survives_being_stored(name):
    settings = freeze(get_config(name))
    assert freeze(json.loads(json.dumps(dataclasses.asdict(settings)))) == settings
    assert freeze(to_config(settings)) == settings != Settings()


def test_every_field_is_documented_and_read():
    read = {
        node.attr
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    }
    assert [name for name, field in fields() if field.name not in read] == []
    assert all(field.metadata["doc"] for _, field in fields())


def test_every_number_has_a_range_that_its_default_is_in():
    assert freeze(default_config()) == Settings()
    numbers = [(name, field) for name, field in fields() if field.type in (int, float)]
    assert [name for name, field in numbers if not {"least", "above"} & set(field.metadata)] == []


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("steps", "1e3", 1000),
        ("optimizer.learning_rate", "1", 1.0),
        ("rollout.redeal", "false", False),
        ("rollout.redeal", "FALSE", False),
        ("rollout.memory", "none", "none"),
        ("model.source", "my models/été 1", "my models/été 1"),
        ("model.source", "123", "123"),
        ("population.opponents", "a=2, b", ("a=2", "b")),
        ("population.opponents", "random", ("random",)),
        ("population.opponents", "('a b', 'c,d')", ("a b", "c,d")),
        ("population.opponents", "['a']", ("a",)),
        ("population.opponents", "", ()),
        ("game.options.size", "[6, 6]", (6, 6)),
        ("game.options.levels", "~/my levels.xsb", "~/my levels.xsb"),
        ("game.options", "{'boxes': 2}", {"boxes": 2}),
    ],
)
def test_an_override_arrives_intact(name, text, value):
    assert repr(overridden(name, text)) == repr(value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("steps", "2.5", "a whole number"),
        ("steps", "true", "a whole number"),
        ("steps", "None", "a whole number"),
        ("steps", "1,000", "a whole number"),
        ("steps", "", "a whole number"),
        ("steps", "{[]}", "a whole number"),
        pytest.param("steps", "9" * 400, "a whole number", id="huge"),
        ("steps", "-1", "at least 0"),
        ("loss.clip", "nan", "a number"),
        ("loss.clip", "1e999", "a number"),
        ("rollout.temperature", "0", "above 0"),
        ("rollout.episodes", "1000000", "at most"),
        ("rollout.redeal", "no", "true or false"),
        ("credit.objective", "best", "one of"),
        ("population.opponents", "(a, b)", "a tuple of strings"),
        ("game.options", "3", "a dictionary"),
        ("game.options", "{1: 2}", "keyed by text"),
        ("game.options.boxes", "{1, 2}", "made of numbers"),
    ],
)
def test_a_wrong_value_names_its_field_and_what_it_must_be(name, text, message):
    with pytest.raises(UserError, match=f"^{name} must be {message}"):
        overridden(name, text)


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("rollout.group_sise", "rollout.group_size"),
        ("step", "steps"),
        ("learning_rate", "optimizer.learning_rate"),
        ("learner.learning_rate", "optimizer.learning_rate"),
        ("checkpoints.every", "checkpoint.every"),
    ],
)
def test_a_typo_suggests_the_right_field(typo, meant):
    with pytest.raises(UserError, match=f"'{typo}'. Did you mean '{meant}'"):
        overridden(typo, "1")


def test_configs_share_nothing():
    config = default_config()
    config.game.options.boxes = 2
    override(config, {"steps": "3", "game.options.size": "5"})
    assert freeze(config) == freeze({"game": {"options": {"boxes": 2}}})
    assert freeze(default_config()).game.options == {}


def test_a_config_of_the_users_own_making_takes_defaults_and_overrides(tmp_path):
    path = config_file(tmp_path, "config = type(config)({'steps': 7})")
    settings = freeze(override(get_config(path), {"rollout.groups": "3"}))
    assert (settings.steps, settings.rollout.groups, settings.rollout.group_size) == (7, 3, 8)


def test_a_field_that_refers_to_another_follows_its_override(tmp_path):
    path = config_file(tmp_path, "config.optimizer.decay_steps = config.get_ref('steps')")
    assert freeze(override(get_config(path), {"steps": "9"})).optimizer.decay_steps == 9


@pytest.mark.parametrize("folder", ["my configs", "été", "12:30"])
def test_a_config_file_opens_by_any_kind_of_path(folder, tmp_path, monkeypatch):
    absolute = config_file(tmp_path / folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in (absolute, f"~/{folder}/mine.py", f"{folder}/mine.py"):
        assert get_config(path).steps == 7


def test_a_config_file_saved_on_windows_opens(tmp_path):
    text = f"{HEAD}    config.model.source = 'été'\n    return config\n"
    (tmp_path / "MINE.PY").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert get_config(str(tmp_path / "MINE.PY")).model.source == "été"


def test_a_config_file_gets_its_argument_whole(tmp_path):
    path = tmp_path / "echo.py"
    path.write_text(
        "from ml_collections import ConfigDict\n"
        "def get_config(text): return ConfigDict({'text': text})"
    )
    assert get_config(f"{path}:game.py:Mine").text == "game.py:Mine"
    with pytest.raises(UserError, match=":ARGUMENT"):
        get_config(str(path))
    with pytest.raises(UserError, match="takes no ':argument'"):
        get_config("kuhn_tiny:game.py")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.rollout.group_sise = 2", r"(?s)line 5.*group_sise.*group_size"),
        ("config.steps = 'many'", r"line 5.*steps"),
        ("import sibling", r"line 5.*No module named 'sibling'"),
        ("config.steps = = 2", r"SyntaxError.*line 5"),
        ("config = {}", "must return an ml_collections.ConfigDict"),
    ],
)
def test_a_broken_config_file_is_explained(line, message, tmp_path):
    with pytest.raises(UserError, match=message):
        get_config(config_file(tmp_path, line))


def test_a_file_without_a_config_is_explained(tmp_path):
    with pytest.raises(UserError, match="no config file"):
        get_config(str(tmp_path / "empty.py"))
    (tmp_path / "empty.py").touch()
    with pytest.raises(UserError, match=r"must define get_config\(\)"):
        get_config(str(tmp_path / "empty.py"))
