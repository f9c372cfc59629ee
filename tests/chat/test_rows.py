"""A chat task's data, as users save it."""

import cProfile
import json
import pstats

import pytest

from mage_jax import UserError
from mage_jax.games.chat.task_set import TaskSet
from tests.chat.desk import Desk

ROWS = [{"customer": name, "text": f'Say "é",\n{at}'} for at, name in enumerate("abab")]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = "customer,text\n" + "".join(f'{n},"Say ""é"",\n{at}"\n' for at, n in enumerate("abab"))


def groups_of(data):
    groups = TaskSet(Desk(), data).groups
    return sorted(([dict(r.fields) for r in g] for g in groups[False] + groups[True]), key=str)


def saved(folder, name, contents):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return str(folder / name)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("rows.jsonl", LINES),
        ("rows.JSONL", "\ufeff" + LINES.replace("}\n", "}\r\n\r\n").rstrip()),
        ("rows.csv", TABLE),
        ("rows.csv", TABLE.replace(',"Say', ', "Say')),
        ("rows.csv", "\ufeff" + TABLE.replace('"\n', '"\r\n') + ",\r\n"),
    ],
)
def test_every_way_to_save_the_rows_gives_the_same_groups(tmp_path, name, contents):
    assert groups_of(saved(tmp_path, name, contents)) == [ROWS[::2], ROWS[1::2]]


def test_a_name_is_one_customer_however_its_accent_is_encoded():
    assert len(groups_of([{"customer": name} for name in ("Zo\u00eb", "Zoe\u0308", "Bo")])) == 2


def test_so_do_parquet_and_a_generator(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parquet.write_table(arrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    generator = iter(ROWS)
    for data in (tmp_path / "rows.parquet", generator, generator):
        assert groups_of(data) == [ROWS[::2], ROWS[1::2]]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("rows.jsonl", LINES + "{oops\n", "Row 5 of .* is not JSON"),
        ("rows.jsonl", LINES + "[1]\n", "Row 5 of .* must be an object"),
        ("rows.jsonl", LINES + '{"text": ""}\n', "Row 5 of .* has no value for 'customer'"),
        ("rows.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("rows.jsonl", "", "needs two values of 'customer'"),
        ("rows.csv", TABLE + "a,b,c\n", "Row 10 of .* has 3 cells"),
        ("rows.csv", "customer;text\na;b\n", "separated by commas"),
        ("rows.xlsx", "", "must be a .jsonl, .csv or .parquet"),
    ],
)
def test_a_bad_file_is_refused_by_its_row(tmp_path, name, contents, message):
    with pytest.raises(UserError, match=message):
        groups_of(saved(tmp_path, name, contents))


def test_reading_grows_with_the_rows_and_drawing_does_not():
    def calls(function):
        with cProfile.Profile() as profile:
            function()
        return pstats.Stats(profile).total_calls

    def costs(count):
        tasks = TaskSet(Desk(), [{"customer": number // 2} for number in range(count)])
        return calls(lambda: tasks.groups), calls(lambda: tasks.rows(7, False, 2))

    (few, drawing), (many, same) = costs(2000), costs(20_000)
    assert 5 * few < many <= 10 * few and drawing == same
