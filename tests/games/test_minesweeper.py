import itertools

import pytest

from mage_jax.games import minesweeper
from mage_jax.games.checks import check_game
from mage_jax.games.minesweeper import MineSweeper
from mage_jax.games.protocol import IllegalAction, Outcome


@pytest.fixture
def episode(monkeypatch):
    """On this board, with 1,2 open:

    * 1 0 0
    1 1 0 0
    1 1 0 0
    * 1 0 0
    """
    board = minesweeper._Board(4, "*100" "1100" "1100" "*100", first=1)  # fmt: skip
    monkeypatch.setattr(minesweeper, "_deal", lambda *_: board)
    return MineSweeper(size=4, mines=2).start(0, False)


def mines_of(game, seed, held_out):
    """Found through the text, by opening each closed cell in an episode of its own."""
    mines = set()
    for cell in game.start(seed, held_out).view(0).actions:
        probe = game.start(seed, held_out)
        probe.play(cell)
        if "hit a mine" in probe.view(0).events[-1]:
            mines.add(cell)
    return frozenset(mines)


def test_a_win_pays_each_kind_of_click(episode):
    rewards = []
    for action in "2,1", "(2, 1)", "1 4", "3,1":
        before = episode.outcome(0).reward
        episode.play(action)
        rewards.append(episode.outcome(0).reward - before)
    assert rewards == [0.5, -1, 2, 10]
    assert episode.outcome(0) == Outcome(11.5, 1, True)
    assert episode.to_move() is None
    assert episode.view(0).situation == "# 1 0 0\n1 1 0 0\n1 1 0 0\n# 1 0 0"
    assert episode.view(0).events == (
        "The game opens 1,2.",
        "You open 2,1, which is safe.",
        "You open 2,1, which was open already.",
        "You open 1,4, which is safe.",
        "You open 3,1, which is safe. You win.",
    )


def test_a_mine_ends_the_episode_and_is_remembered(episode):
    episode.play("1,3")
    assert episode.view(0).actions == ("1,1", "2,1", "3,1", "4,1")
    episode.play("4,1")
    assert episode.view(0).events[-1] == "You open 4,1 and hit a mine. You lose."
    assert episode.view(0).situation == "# 1 0 0\n# 1 0 0\n# 1 0 0\n* 1 0 0"
    assert episode.outcome(0) == Outcome(pytest.approx(1.9), pytest.approx(11 / 13), False)
    with pytest.raises(IllegalAction):
        episode.play("2,1")


@pytest.mark.parametrize("action", ["0,1", "5,1", "1,5", "-1,2", "12", "1,2,3", "9" * 5000 + ",1"])
def test_text_that_names_no_cell_is_illegal(episode, action):
    with pytest.raises(IllegalAction):
        episode.play(action)


@pytest.mark.parametrize(("size", "mines"), [(6, 3), (6, 4), (6, 5), (3, 1), (3, 4)])
def test_boards_start_undecided_and_their_numbers_count_the_mines(size, mines):
    game = MineSweeper(size=size, mines=mines)
    for seed, held_out in itertools.product(range(15), (False, True)):
        found = mines_of(game, seed, held_out)
        episode = game.start(seed, held_out)
        assert len(found) == mines < len(episode.view(0).actions)
        while episode.to_move() is not None:
            episode.play(min(set(episode.view(0).actions) - found))
        assert episode.outcome(0).success
        for row, line in enumerate(episode.view(0).situation.split("\n"), 1):
            for column, symbol in enumerate(line.split(), 1):
                around = {f"{row + r},{column + c}" for r in (-1, 0, 1) for c in (-1, 0, 1)}
                assert symbol == ("#" if f"{row},{column}" in found else str(len(around & found)))


def test_no_task_is_on_both_sides_even_where_seeds_repeat_tasks():
    game = MineSweeper(size=3, mines=1)
    training, held_out = (
        {(mines_of(game, seed, side), game.start(seed, side).view(0).anchor) for seed in range(200)}
        for side in (False, True)
    )
    assert 1 < len(held_out) < len(training) < 100
    assert not training & held_out


@pytest.mark.parametrize("options", [{}, {"size": 4, "mines": 2}])
def test_conformance(options):
    check_game(MineSweeper(**options))
