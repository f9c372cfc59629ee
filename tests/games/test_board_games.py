import collections
import random

import pytest

from mage_jax import IllegalAction, Outcome, UserError, View
from mage_jax.games import tictactoe
from mage_jax.games.openspiel.boards import ConnectFour
from tests.games.two_player import match, played, pool

TICTACTOE, CONNECT_FOUR = tictactoe.TicTacToe(), ConnectFour()


def test_each_seat_sees_its_own_marks_as_x():
    episode = played(TICTACTOE, 0, "2,2", "1,3", "3,1")
    board = "_ _ X\n_ O _\nO _ _"
    assert episode.view(1) == View(
        events=("They play 2,2.", "You play 1,3.", "They play 3,1."),
        situation=board,
        actions=("1,1", "1,2", "2,1", "2,3", "3,2", "3,3"),
        anchor=board,
    )
    assert episode.view(0).situation == "_ _ O\n_ X _\nX _ _"


def test_the_anchor_ignores_the_order_of_moves():
    one = played(TICTACTOE, 0, "1,1", "2,2", "3,3", "1,2").view(0)
    other = played(TICTACTOE, 0, "3,3", "1,2", "1,1", "2,2").view(0)
    assert one.anchor == other.anchor and one.events != other.events


def test_a_win_and_a_draw():
    won = played(TICTACTOE, 0, "1,1", "2,1", "1,2", "2,2", "1,3")
    assert [won.view(seat).events[-1] for seat in (0, 1)] == ["You win.", "You lose."]
    assert won.outcome(0) == Outcome(reward=10, score=1, success=True)
    assert won.outcome(1) == TICTACTOE.forfeit == Outcome(reward=-10, score=-1, success=False)
    drawn = match(TICTACTOE, "perfect", "perfect", seed=0)
    assert drawn.view(0).events[-1] == "It is a draw."
    assert drawn.outcome(0) == drawn.outcome(1) == Outcome()


@pytest.mark.parametrize("action", ["2,2", "0,0", "4,1", "5", ""])
def test_taken_and_unknown_cells_are_illegal(action):
    with pytest.raises(IllegalAction):
        played(TICTACTOE, 0, "2,2", action)


def test_a_fixed_order_takes_its_first_free_cell():
    episode = match(TICTACTOE, "order:402681357", "order:048261357", seed=0)
    moves = [event[-4:-1] for event in episode.view(0).events[:-1]]
    assert moves == ["2,2", "1,1", "1,3", "3,3", "3,1"]


@pytest.mark.parametrize("seat", [0, 1])
def test_perfect_play_loses_to_no_line(seat):
    perfect, rng = TICTACTOE.opponent("perfect"), random.Random(0)
    lines, scores = [()], set()
    while lines:
        line = lines.pop()
        episode = played(TICTACTOE, 0, *line)
        if (mover := episode.to_move()) is None:
            scores.add(episode.outcome(seat).score)
        else:
            moves = [perfect.act(episode, rng)] if mover == seat else episode.view(mover).actions
            lines += [(*line, move) for move in moves]
    assert scores == {0, 1}


def test_perfect_play_varies_among_the_best_moves():
    perfect, rng = TICTACTOE.opponent("perfect"), random.Random(0)
    replies = collections.Counter(perfect.act(played(TICTACTOE, 0, "2,2"), rng) for _ in range(800))
    assert set(replies) == {"1,1", "1,3", "3,1", "3,3"}
    assert min(replies.values()) > 150  # Four standard deviations under 200.


@pytest.mark.parametrize("game", [TICTACTOE, CONNECT_FOUR])
def test_tree_search_beats_random_play_and_varies_with_its_rng(game):
    episodes = [match(game, "mcts:100", "random", seed) for seed in range(20)]
    assert sum(episode.outcome(0).success for episode in episodes) >= 16
    assert len({episode.view(0).events[0] for episode in episodes}) > 1


def test_the_papers_pool():
    weights = [weight for _, weight in pool(TICTACTOE, tictactoe.PAPER_POOL)]
    assert [16 * weight for weight in weights] == [8, 1, 1, 1, 1, 1, 1, 2]


def test_connect_four_pieces_fall():
    view = played(CONNECT_FOUR, 0, "4", "4", "1").view(1)
    assert view.events == ("They play 4.", "You play 4.", "They play 1.")
    assert view.situation.splitlines() == ["_ _ _ _ _ _ _"] * 4 + ["_ _ _ X _ _ _", "O _ _ O _ _ _"]


def test_connect_four_closes_a_full_column():
    episode = played(CONNECT_FOUR, 0, *"444444")
    assert episode.view(0).actions == tuple("123567")
    assert CONNECT_FOUR.opponent("order:4352617").act(episode, None) == "3"
    with pytest.raises(IllegalAction):
        episode.play("4")


def test_connect_four_is_won_by_four_in_a_column():
    assert played(CONNECT_FOUR, 0, *"1212121").outcome(0) == Outcome(10, 1, True)


@pytest.mark.parametrize(
    ("game", "name", "message"),
    [
        (TICTACTOE, "x", "Choose from: mcts:N, order:402681357, perfect, random"),
        (TICTACTOE, "mcts", "as in 'mcts:100'"),
        (TICTACTOE, "mcts:1", "from 2"),
        (TICTACTOE, "mcts:2.5", "from 2"),
        (TICTACTOE, "order:012345677", "each of the digits 012345678 once"),
        (CONNECT_FOUR, "order:0123456", "each of the digits 1234567 once"),
        (CONNECT_FOUR, "perfect", "Unknown Connect Four opponent"),
    ],
)
def test_bad_opponent_names(game, name, message):
    with pytest.raises(UserError, match=message):
        game.opponent(name)
