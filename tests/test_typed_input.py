"""Properties of what users type or draw: opponent lists, overrides and level files.

What is well formed means what it says. Anything else is either read or refused with a message.
"""

import contextlib
import itertools
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mage_jax import UserError, default_config
from mage_jax.config.inputs import override
from mage_jax.config.validation import fields, freeze, to_config
from mage_jax.games.sokoban.files import read_levels
from mage_jax.games.sokoban.levels import Level
from mage_jax.population.pool import parse_pool, with_absolute_paths


def soup(*pieces, most=6):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


NAMES = st.sampled_from(
    [
        *("random", "mcts:100", "mirror", "snapshots", "snapshot:12", "table:0/0.5/1", "api:a/b:1"),
        *("model:org/name", "run:runs/a", "run:runs/lr=0.1@20", "lr=0.001/my file.py:Statue"),
    ]
)
WEIGHTS = st.none() | st.integers(1, 99) | st.floats(1e-6, 1e6)
ENTRIES = soup(
    *("run:", "model:", "snapshot:", "api:", "a", "a.py", ":", "=", "@", "/", " ", "~", "\0", "²"),
    *("0", "1", "1e308", "1e-320", "-", ".", "x" * 300, "9" * 5000),
)


@given(st.dictionaries(NAMES, WEIGHTS, min_size=1), st.sampled_from(["=", " = "]))
def test_opponents_get_the_shares_that_their_weights_say(weights, equals):
    entries = [name if w is None else f"{name}{equals}{w}" for name, w in weights.items()]
    pool = parse_pool(entries)
    total = sum(weight or 1 for weight in weights.values())
    assert [opponent.name for opponent in pool] == list(weights)
    assert list(pool.values()) == pytest.approx([(w or 1) / total for w in weights.values()])
    absolute = with_absolute_paths(entries)
    assert list(parse_pool(absolute).values()) == list(pool.values())
    assert with_absolute_paths(absolute) == absolute


@settings(max_examples=400)
@given(st.lists(ENTRIES, min_size=1, max_size=2))
@example(["a=1e308", "b=1e308"])
@example(["run:" + "x" * 300 + "=1"])
@example(["snapshot:" + "9" * 5000])
@example(["\0a.py:a"])
def test_any_list_of_opponents_is_a_distribution_or_is_refused(entries):
    with contextlib.suppress(UserError):
        pool = parse_pool(entries)
        assert len(pool) == len(entries) and sum(pool.values()) == pytest.approx(1)
        with_absolute_paths(entries)


FIELDS = dict(fields())
LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=5),
    lambda items: st.lists(items, max_size=3).map(tuple),
    max_leaves=4,
)
FLAGS = soup(
    *("1", "-", ".", "e", "j", "1e999", "nan", "true", "None", "...", "a", "b'a'", "é", "\0", " "),
    *(",", ":", "'", "(", ")", "[", "]", "{", "}", "{'a': 1}", "{1}", "\udcff", "-" * 9000),
)
FREE_NAMES = st.sampled_from(["game.options", "game.options.a", "game.mixture", "game.mixture.a"])
FREE_NAMES |= soup("a", "name", "options", "weight", "keys", "_", ".").map("game.mixture.{}".format)


@given(LITERALS)
def test_an_option_written_as_python_arrives_as_that_value(value):
    options = freeze(override(default_config(), {"game.options.a": repr(value)})).game.options
    assert repr(options) == repr({"a": value})


@given(st.sampled_from([name for name, field in FIELDS.items() if field.type is not str]))
def test_overriding_a_field_with_its_own_value_changes_nothing(name):
    config = default_config()
    value = config[name].to_dict() if hasattr(config[name], "to_dict") else config[name]
    assert freeze(override(config, {name: repr(value)})) == freeze(config)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(list(FIELDS)) | FREE_NAMES, FLAGS, min_size=1, max_size=2))
@example({"game.options": "1", "game.options.a": "1"})
@example({"game.options.a": "1e999"})
@example({"steps": "-" * 9000 + "1"})
def test_any_overrides_give_settings_that_can_be_stored_or_are_refused(flags):
    with contextlib.suppress(UserError):
        frozen = freeze(override(default_config(), flags))
        stored = json.dumps(to_config(frozen).to_dict())
        assert freeze(json.loads(stored)) == frozen


@st.composite
def rooms(draw):
    """The rows of a walled room with a box left to push, and the level that they stand for."""
    width, height = draw(st.integers(5, 12)), draw(st.integers(3, 5))
    inside = [row * width + at for row in range(1, height - 1) for at in range(1, width - 1)]
    player, box, target, *free = draw(st.permutations(inside))
    placed = free[: draw(st.integers(0, 2))]
    symbols = dict.fromkeys(inside, " ") | dict.fromkeys(placed, "*")
    symbols |= {player: "@", box: "$", target: "."}
    cells = "".join(symbols.get(cell, "#") for cell in range(width * height))
    masks = (
        sum(1 << cell for cell in each) for each in (inside, [target, *placed], [box, *placed])
    )
    rows = [cells[start : start + width] for start in range(0, len(cells), width)]
    return rows, Level(width, height, *masks, player)


def run_lengths(rows):
    runs = itertools.groupby("|".join(rows).replace(" ", "-"))
    return "".join(f"{n}{symbol}" if (n := len(list(run))) > 1 else symbol for symbol, run in runs)


NOTATIONS = st.sampled_from(
    [
        "\n".join,
        lambda rows: "\n".join(rows).replace(" ", "_"),
        lambda rows: "\n".join(f"   {row}  " for row in rows),
        lambda rows: "\n".join(run_lengths([row]) for row in rows),
        run_lengths,
    ]
)
GAPS = st.sampled_from(["\n\n", "\n; 12\n", "\nTitle: The #1 room\n", "\n\nLevel 3\n\n"])


@pytest.fixture(scope="module")
def level_file(tmp_path_factory):
    return tmp_path_factory.mktemp("levels") / "levels.xsb"


@given(st.lists(st.tuples(rooms(), NOTATIONS, GAPS), min_size=1, max_size=3), st.booleans())
def test_every_level_of_a_file_is_read_in_any_notation(level_file, written, windows):
    text = "".join(notation(rows) + gap for (rows, _), notation, gap in written)
    level_file.write_text(text, newline="\r\n" if windows else "\n")
    assert read_levels(level_file) == [level for (_, level), _, _ in written]


@settings(max_examples=200)
@given(rooms(), st.integers(0, 60), soup(*"#@$.* -|()x\t\n", "3", "99999", most=2))
def test_a_damaged_level_never_vanishes_without_a_word(level_file, room, at, damage):
    text = "\n".join(room[0])
    at %= len(text)
    level_file.write_text(f"#####\n#@$.#\n#####\n\n{text[:at]}{damage}{text[at + 1 :]}\n")
    with contextlib.suppress(UserError):
        first, second = read_levels(level_file)
        assert first.width == 5 and second.boxes.bit_count() == second.targets.bit_count()
