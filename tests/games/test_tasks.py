import subprocess
import sys

import pytest

from mage_jax.errors import UserError
from mage_jax.games import tasks
from mage_jax.games.registry import load_game


def test_a_fifth_is_held_out_whatever_the_order_and_the_company():
    names = [str(number) for number in range(5000)]
    training, held_out = tasks.split(names, str)
    assert len(held_out) == pytest.approx(1000, abs=100)
    assert sorted(training + held_out) == sorted(names)
    assert tasks.split(names[::-1] * 2, str) == (training, held_out)
    assert set(tasks.split(names[:100], str)[1]) == set(held_out) & set(names[:100])


def test_two_tasks_are_always_split_and_one_serves_both_sides():
    for number in range(50):
        training, held_out = tasks.split([f"a{number}", f"b{number}"], str)
        assert sorted(training + held_out) == [f"a{number}", f"b{number}"]
        assert len(held_out) == 1
    assert tasks.split(["only"], str) == (["only"], ["only"])


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ("minesweeper", {"size": 2}, "size must be a whole number from 3 to 20, not 2"),
        ("minesweeper", {"size": "6"}, "size must be a whole number"),
        ("minesweeper", {"size": 4, "mines": 9}, "mines must be a whole number from 1 to 8"),
        ("minesweeper", {"mines": True}, "mines must be a whole number"),
        ("sokoban", {"boxes": 2.0}, "boxes must be a whole number"),
        ("sokoban", {"min_solution": 22}, "min_solution must be a whole number from 1 to 21"),
        ("sokoban", {"moves_per_turn": 4}, "moves_per_turn must be a whole number from 1 to 3"),
        ("sokoban", {"moves_per_turn": 1}, "an episode has only .* = 7"),
        ("sokoban", {"size": 5, "boxes": 1, "min_solution": 20}, "Found no Sokoban level with"),
        ("sokoban", {"levels": 3}, "levels must be text"),
        ("sokoban", {"evaluation_levels": "a.xsb"}, "needs game.options.levels too"),
        ("alfworld", {"task_types": "heat,cold"}, "task type 'cold'. Did you mean 'cool'"),
        ("alfworld", {"task_types": ()}, "task_types must list some of pick, look"),
        ("webshop", {"max_turns": 0}, "max_turns must be a whole number from 1"),
    ],
)
def test_a_bad_option_is_named(game, options, message):
    with pytest.raises(UserError, match=message):
        load_game(game, options)


@pytest.mark.parametrize(("game", "module"), [("alfworld", "alfworld"), ("webshop", "rapidfuzz")])
def test_a_missing_extra_says_what_to_install(game, module):
    script = (
        f"import sys; sys.modules[{module!r}] = None\n"
        f"from mage_jax.games.registry import load_game; load_game({game!r}, {{}})"
    )
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "UserError" in error and f"pip install 'mage-jax[{game}]'" in error


def test_a_file_over_the_limit_is_refused(tmp_path):
    file = tmp_path / "large"
    file.write_bytes(bytes(2**20 + 1))
    with pytest.raises(UserError, match="large is over the limit of 1 MB"):
        tasks.read_bytes(file, 1)


def test_tasks_are_the_same_in_every_process():
    script = (
        "from mage_jax.games.registry import load_game\n"
        "for name in 'sokoban', 'minesweeper':\n"
        "    print([load_game(name, {}).start(seed, True).view(0) for seed in range(5)])"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env={"PYTHONHASHSEED": hash_seed})
        for hash_seed in "12"
    )
    assert first == second
