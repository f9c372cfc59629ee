import random
import textwrap

import pytest

from mage_jax import UserError
from mage_jax.games.kuhn import Kuhn
from mage_jax.games.registry import load_game, load_opponent
from tests.games.two_player import played

SOURCE = """
    import dataclasses
    from mage_jax import Game, Opponent

    @dataclasses.dataclass
    class Mine(Game):
        size: int
        colour: str = "red"

        def start(self, seed, held_out):
            raise NotImplementedError

    class Open(Mine):
        def __init__(self, *_, **options):
            super().__init__(**options)

    class Unfinished(Game):
        pass

    class Timid(Opponent):
        def act(self, episode, rng):
            return "pass"
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(textwrap.dedent(SOURCE))
    return path


@pytest.mark.parametrize("name", ["kuhn", "mage_jax.games.kuhn:Kuhn"])
def test_a_game_loads_by_name_or_import_path(name):
    assert type(load_game(name, {})) is Kuhn


def test_a_game_loads_from_a_file_with_its_options(file):
    game = load_game(f"{file}:Mine", {"size": 3})
    assert (game.size, game.colour) == (3, "red")


def test_a_game_may_take_any_options(file):
    assert load_game(f"{file}:Open", {"size": 3}).size == 3


@pytest.mark.parametrize("line", ["def broken(:", "size = missing + 1"])
def test_a_file_that_does_not_run_is_explained_with_its_line(line, file):
    file.write_text(f"import mage_jax\n{line}\n")
    with pytest.raises(UserError, match=r"Cannot import .*mine\.py, line 2"):
        load_game(f"{file}:Mine", {})


def test_a_file_runs_once_so_that_its_opponents_know_its_classes(file):
    assert load_game(f"{file}:Mine", {"size": 3}) == load_game(f"{file}:Mine", {"size": 3})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("khun", {}, "Unknown game 'khun'. Did you mean 'kuhn'"),
        ("kuhn", {"cards": 4}, "has no options, but got 'cards'"),
        ("open_spiel", {}, "needs --config.game.options.name="),
        ("{file}:Mine", {"size": 3, "color": "blue"}, "Did you mean 'colour'"),
        ("{file}:Absent", {}, "no class 'Absent' that is a mage_jax.Game"),
        ("{file}:Timid", {}, "no class 'Timid' that is a mage_jax.Game"),
        ("{file}:Unfinished", {}, "must define: start"),
        ("{file}.absent.py:Mine", {}, "Cannot import"),
        ("no_such_module:Mine", {}, "Cannot import"),
    ],
)
def test_games_that_do_not_load(name, options, message, file):
    with pytest.raises(UserError, match=message):
        load_game(name.format(file=file), options)


def test_random_plays_every_legal_action():
    game, rng = load_game("tictactoe", {}), random.Random(0)
    opponent, episode = load_opponent(game, "random"), played(game, 0, "2,2")
    assert {opponent.act(episode, rng) for _ in range(200)} == set(episode.view(1).actions)


def test_an_opponent_from_a_file_plays_a_built_in_game(file):
    assert load_opponent(Kuhn(), f"{file}:Timid").act(played(Kuhn(), 0), None) == "pass"


def test_a_name_with_an_argument_goes_to_the_game():
    assert load_opponent(load_game("tictactoe", {}), "mcts:30").simulations == 30


def test_an_unknown_opponent_never_plays_at_random(file):
    with pytest.raises(UserError, match="Unknown Kuhn poker opponent 'randm'"):
        load_opponent(Kuhn(), "randm")
    with pytest.raises(UserError, match="This game has only 'random'"):
        load_opponent(load_game(f"{file}:Mine", {"size": 3}), "timid")
