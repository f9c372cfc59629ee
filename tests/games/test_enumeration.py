"""The small multi-agent games, and their exact yardsticks."""

import pytest

from mage_jax import check_game
from mage_jax.games import signals
from mage_jax.games.enumeration import exact_yardsticks
from mage_jax.games.registry import load_game
from tests.evaluation.test_scoring import evaluate, rows
from tests.rollout.scripts import KUHN, say, text_of

DILEMMA = load_game("prisoners_dilemma", {})
DILEMMA_POOL = ("tit_for_tat", "always_defect", "always_cooperate")


def yardsticks(game, names, episodes):
    return game.yardsticks([(game.opponent(name), 1) for name in names], episodes, True)


@pytest.mark.parametrize(
    ("name", "opponents"),
    [
        ("kuhn3", ["caller", "bluffer"]),
        ("signals", ["green-red-blue"]),
        ("prisoners_dilemma", ["grudger", "win_stay_lose_shift"]),
    ],
)
def test_conformance(name, opponents):
    check_game(load_game(name, {}), opponents)


def test_playing_out_every_line_gives_the_known_values_of_kuhn_poker():
    weights = {"conservative": 0.3, "aggressive": 0.3, "intermediate": 0.4}
    pool = [(KUHN.opponent(name), weight) for name, weight in weights.items()]
    best = exact_yardsticks(KUHN, pool, 3, True)
    assert best.memoryless == pytest.approx([1 / 8] * 3)
    assert best.best_possible == pytest.approx([1 / 8, 73 / 360, 257 / 1080])


def test_a_convention_takes_two_different_words_to_learn():
    """One pair is known after an episode, which leaves a toss-up for two deals in three."""
    best = yardsticks(load_game("signals", {}), signals.PARTNERS, 2)
    assert best.memoryless == pytest.approx([1 / 3] * 2)
    assert best.best_possible == pytest.approx([1 / 3, 1 / 3 + 2 / 3 / 2])


def test_a_long_meta_episode_has_its_yardsticks():
    best = yardsticks(load_game("signals", {}), signals.PARTNERS[:1], 500)
    assert best.best_possible == pytest.approx([1] * 500)
    assert best.best_total == pytest.approx(500)


def test_yardsticks_that_are_out_of_reach_are_left_out(monkeypatch):
    monkeypatch.setattr("mage_jax.games.enumeration._MOST_WORK", 10_000)
    best = yardsticks(DILEMMA, ["tit_for_tat"], 500)
    assert (best.best_possible, best.best_total) == ((), None)


def test_against_two_who_always_fold_every_hand_wins_both_antes():
    assert yardsticks(load_game("kuhn3", {}), ["folder"], 1).memoryless == pytest.approx([2])


@pytest.mark.parametrize(
    ("name", "total"), [("tit_for_tat", 8 * 3 + 5), ("always_defect", 9), ("always_cooperate", 45)]
)
def test_the_best_total_of_nine_rounds_against_a_known_opponent(name, total):
    assert yardsticks(DILEMMA, [name], 3).best_total == pytest.approx(total)


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        ("tit_for_tat", [3 + 3 + 5, 0 + 3 + 5]),
        ("grudger", [3 + 3 + 5, 0 + 0 + 1]),
        ("tit_for_two_tats", [3 + 3 + 5, 3 + 3 + 5]),
        ("win_stay_lose_shift", [3 + 3 + 5, 0 + 0 + 1]),
    ],
)
def test_a_last_defection_is_answered_in_the_next_episode(name, scores):
    def agent(request):
        rounds = text_of(request).rpartition("Episode")[2].count("and they")
        return say("defect" if rounds == 2 else "cooperate")

    assert [row.score for row in rows(evaluate(agent, [name], game=DILEMMA))] == scores


def test_the_memory_control_leaves_the_opponents_memory_alone():
    """An agent that ignores its memory gains nothing from it, though its opponent adapts."""
    evaluation = evaluate(lambda _: say("defect"), DILEMMA_POOL, game=DILEMMA)
    first, second = rows(evaluation, "tit_for_tat")
    assert (first.score, second.score, second.control, second.gain) == (7, 3, 3, 0)


def test_three_seats_are_scored_against_every_table_of_the_pool():
    """The best of n cards is ours with chance 1/n, so only the antes of those who fold are won."""
    game, one = load_game("kuhn3", {}), {"episodes": 1}
    evaluation = evaluate("maniac", ["caller", "folder"], game=game, rollout=one)
    scores = {row.opponent: row.score for row in evaluation.rows}
    assert scores == pytest.approx({"caller": 0, "folder": 2, "all": (0 + 2 + 2 * 0.5) / 4})
    assert all(row.exact for row in evaluation.rows)
    assert {row.seat for row in evaluation.seat_rows} == {0, 1, 2}
