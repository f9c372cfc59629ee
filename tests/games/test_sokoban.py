import collections

import pytest

from mage_jax.errors import UserError
from mage_jax.games.checks import check_game
from mage_jax.games.protocol import IllegalAction
from mage_jax.games.sokoban import levels
from mage_jax.games.sokoban.game import Sokoban
from tests.games.real_data import real_data

STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def shortest_solution(grid):
    """A plain search that reads only what the agent reads, and shares no code with the game."""
    cells = {
        (row, column): symbol
        for row, line in enumerate(grid.split("\n"))
        for column, symbol in enumerate(line.split())
    }
    walls, targets, boxes, (player,) = (
        frozenset(cell for cell in cells if cells[cell] in symbols)
        for symbols in ("#", "O*+", "X*", "P+")
    )
    paths = {(player, boxes): []}
    queue = collections.deque(paths)
    while queue:
        (row, column), boxes = position = queue.popleft()
        if boxes == targets:
            return paths[position]
        for name, (down, right) in STEPS.items():
            ahead, beyond = (row + down, column + right), (row + 2 * down, column + 2 * right)
            if ahead in walls or (ahead in boxes and beyond in walls | boxes):
                continue
            after = ahead, (boxes - {ahead} | {beyond} if ahead in boxes else boxes)
            if after not in paths:
                paths[after] = [*paths[position], name]
                queue.append(after)
    return None


@pytest.fixture
def start(tmp_path):
    def start(*rows):
        (tmp_path / "level.xsb").write_text("\n".join(rows))
        return Sokoban(levels=str(tmp_path / "level.xsb")).start(0, False)

    return start


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 200),
        ({"boxes": 1}, 30),
        ({"boxes": 3}, 30),
        ({"size": 5, "boxes": 1, "min_solution": 2, "max_solution": 6, "moves_per_turn": 1}, 30),
    ],
)
def test_generated_levels_are_solved_within_their_bounds_through_the_text(options, count):
    game = Sokoban(**options)
    options = {"boxes": 2, "min_solution": 5, "max_solution": 21, "moves_per_turn": 3} | options
    for seed in range(count):
        episode = game.start(seed, held_out=seed % 2 == 1)
        grid = episode.view(0).situation
        moves, stride = shortest_solution(grid), options["moves_per_turn"]
        assert grid.count("X") == options["boxes"]
        assert options["min_solution"] <= len(moves) <= options["max_solution"]
        for turn in range(game.max_turns):
            if action := " ".join(moves[turn * stride : (turn + 1) * stride]):
                assert action in episode.view(0).actions
                episode.play(action)
        outcome = episode.outcome(0)
        assert outcome.success and outcome.score == 1 and episode.to_move() is None
        assert outcome.reward == pytest.approx(10 + options["boxes"] - 0.1 * len(moves))


def test_an_episode_ends_exactly_when_no_solution_is_left():
    game, lost = Sokoban(), 0
    for seed in range(40):
        episode = game.start(seed, False)
        for turn in range(game.max_turns):
            actions = episode.view(0).actions
            episode.play(actions[(31 * seed + 17 * turn) % len(actions)])
            moves = shortest_solution(episode.view(0).situation)
            assert (episode.to_move() is None) == (not moves)
            if not moves:
                lost += moves is None
                break
    assert lost > 10


def test_every_move_of_a_turn_is_paid(start):
    episode = start("#########", "#       #", "#@$.    #", "#       #", "#   $.  #", "#########")
    episode.play("Left, right, RIGHT")
    assert episode.outcome(0).reward == pytest.approx(-0.1 + 0.9 - 1.1)
    assert episode.view(0).events[-1] == (
        "You cannot move left. You push a box right. It lands on a target. "
        "You push a box right. It leaves a target."
    )
    assert episode.view(0).situation.split("\n")[2] == "# _ _ + X _ _ _ #"


def test_moves_after_the_end_are_not_made(start):
    episode = start("######", "#@$. #", "######")
    episode.play("right right left")
    assert episode.outcome(0).reward == pytest.approx(10.9)
    assert episode.view(0).situation == "# # # # # #\n# _ P * _ #\n# # # # # #"
    with pytest.raises(IllegalAction):
        episode.play("left")


def test_two_boxes_in_a_row_do_not_move(start):
    episode = start("########", "#      #", "#@$$ ..#", "#      #", "########")
    episode.play("right")
    assert episode.view(0).events[-1] == "You cannot move right."


@pytest.mark.parametrize("action", ["up up up up", "right jump", "r", ""])
def test_a_turn_with_any_bad_move_is_illegal(start, action):
    with pytest.raises(IllegalAction):
        start("######", "#@$. #", "######").play(action)


def test_a_search_that_runs_out_of_budget_proves_nothing():
    level = Sokoban().level(0, False)
    assert levels.solve(level, budget=2) == levels.Search(None, hopeless=False)


def test_no_level_is_on_both_sides_even_where_seeds_repeat_levels():
    game = Sokoban(size=5, boxes=1)
    training, held_out = (
        {game.start(seed, side).view(0).anchor for seed in range(1000)} for side in (False, True)
    )
    assert 20 < len(held_out) < len(training) < 500
    assert not training & held_out


def test_evaluation_levels_are_taken_out_of_training(tmp_path):
    short, long = "#####\n#@$.#\n#####\n\n", "######\n#@$ .#\n######\n\n"
    (tmp_path / "all.xsb").write_text(short + long)
    (tmp_path / "test.xsb").write_text(long)
    both, test = str(tmp_path / "all.xsb"), str(tmp_path / "test.xsb")
    game = Sokoban(levels=both, evaluation_levels=test)
    assert {game.level(seed, False).width for seed in range(4)} == {5}
    assert {game.level(seed, True).width for seed in range(4)} == {6}
    assert (game.held_out_tasks, Sokoban().held_out_tasks) == (1, None)
    with pytest.raises(UserError, match="leaves none to train on"):
        Sokoban(levels=test, evaluation_levels=both)


def test_every_boxoban_level_can_be_played_from_one_side():
    game = Sokoban(levels=str(real_data("boxoban_test_000.txt")))
    training, held_out = (
        {game.start(seed, side).view(0).situation for seed in range(1000)} for side in (False, True)
    )
    assert len(training) + len(held_out) == len(training | held_out) == 1000
    assert all(grid.count("X") == grid.count("O") == 4 for grid in training | held_out)


@pytest.mark.parametrize("options", [{}, {"size": 5, "boxes": 1, "max_solution": 7}])
def test_conformance(options):
    check_game(Sokoban(**options))
