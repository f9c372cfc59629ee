from pathlib import Path

import pytest

from mage_jax.errors import UserError
from mage_jax.games.sokoban.files import read_levels

SAMPLE = (Path(__file__).parent / "fixtures" / "levels.xsb").read_text()
GRIDS = [
    "# # # # #\n# P X O #\n# # # # #",
    "# # # # # #\n# # # _ _ #\n# P X _ O #\n# _ * _ # #\n# # # # # #",
    "# # # # # # #\n# # # _ _ _ #\n# + _ X X O #\n# _ _ _ _ _ #\n# # # # # # #",
]


def read(tmp_path, content):
    file = tmp_path / "mine.xsb"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [level.draw() for level in read_levels(file)]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(SAMPLE, id="as it is"),
        pytest.param(SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"), id="Windows"),
        pytest.param(SAMPLE.replace("\n", "\r"), id="old Mac"),
        pytest.param(SAMPLE.encode("utf-16"), id="UTF-16"),
        pytest.param(SAMPLE.replace("Third", "Troisième").encode("latin-1"), id="Latin-1"),
        pytest.param(SAMPLE.replace("\n", " \t\n").rstrip(), id="trailing blanks"),
        pytest.param(SAMPLE.replace(" ", "\N{NO-BREAK SPACE}"), id="from a web page"),
        pytest.param(SAMPLE.replace("\n", "\n    "), id="indented"),
        pytest.param(SAMPLE.replace("\n", "\n\t"), id="indented by tabs"),
        pytest.param(SAMPLE.replace("\n\n", "\n"), id="titles but no blank lines"),
        pytest.param(SAMPLE.replace("#@$.#", "#@$.# ; easy"), id="comment after a row"),
        pytest.param(SAMPLE.replace("; 1\n", "\ufeff"), id="joined files"),
        pytest.param(SAMPLE.replace("#@$.#", "#@$.#*"), id="ornament"),
        pytest.param(SAMPLE.replace("; 1", "######\n# My set #\n######\n### 1 ###\n"), id="banner"),
    ],
)
def test_levels_load_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == GRIDS


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("#@$.x#", r"mine.xsb, line 4: 'x' is none of"),
        ("#@$.\t#", r"line 4: '\\t' is none of"),
        ("# $. #", "line 3: the level has 0 players"),
        ("#@$.@#", "line 3: the level has 2 players"),
        ("#@$$.#", r"line 3: the level's boxes \(2\) and targets \(1\) differ"),
        ("#@$.", "line 4: the outer wall has a gap near column 4"),
        ("#@$#.#", "line 4: the . in column 5 is walled off"),
        ("#@*  #", "line 3: the level has no box left to push"),
        ("#@$." + "#" * 70, "line 3: the level is over the limit of 64 by 64"),
        ("#@$. #x", "line 4: 'x' is none of"),
        ("#@$. # easy", "line 4: 'e' is none of"),
        ("#PXO #", "line 4: 'P' is none of"),
    ],
)
def test_a_malformed_level_is_named_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, f"Title\n\n######\n{row}\n######\n\n#####\n#@$.#\n#####\n")


def test_levels_that_touch_are_refused(tmp_path):
    with pytest.raises(UserError, match="line 1: the level has 2 players"):
        read(tmp_path, "#####\n#@$.#\n#####\n" * 2)


@pytest.mark.parametrize("content", ["", "Just a title\n", bytes(range(128, 256))])
def test_a_file_without_levels_says_what_one_looks_like(tmp_path, content):
    with pytest.raises(UserError, match=r"Found no Sokoban level in .*# for a wall"):
        read(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*gone\.xsb: No such file"):
        read_levels(tmp_path / "gone.xsb")


def test_a_folder_gives_its_level_files_in_order(tmp_path):
    (tmp_path / "b.XSB").write_text(SAMPLE)
    (tmp_path / "a.txt").write_text("#####\n#@$.#\n#####")
    for other in "._a.txt", "notes.md":
        (tmp_path / other).write_text("#@#")
    assert [level.draw() for level in read_levels(tmp_path)] == [GRIDS[0], *GRIDS]


@pytest.mark.parametrize("line", ["6#|#@-$.#|6#", "3(2#)|#@_$.#|6#|"])
def test_a_level_in_run_length_notation_is_read_beside_a_drawn_one(tmp_path, line):
    drawn = "######\n#@ $.#\n######"
    assert read(tmp_path, f"#####\n#@$.#\n#####\n\n{line}\n") == [GRIDS[0], *read(tmp_path, drawn)]
