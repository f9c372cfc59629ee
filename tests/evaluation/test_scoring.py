import functools
import json

import pytest
from rich.console import Console

from mage_jax.config.validation import freeze
from mage_jax.games.kuhn import PAPER_POOL
from mage_jax.games.openspiel.any_game import AnySpielGame
from mage_jax.population.pool import parse_pool
from mage_jax.rollout.contestants import AGENT, Script
from mage_jax.rollout.meta_episode import MetaEpisodeRunner
from mage_jax.scores.summary import score
from tests.rollout.scripts import CODEC, KUHN, dice, finish, options_of, say, text_of
from tests.rollout.toys import Ladder

# Whether to bet a Jack, a Queen and a King, after each sequence of moves.
MEMORYLESS = {"": "100", "p": "101", "b": "001", "pb": "001"}  # Worth 1/8 against the pool.
LOOSE = {"": "000", "p": "101", "b": "011", "pb": "011"}  # Worth 1/10, but 1/3 against a bluffer.


def by_table(request, table=MEMORYLESS):
    if not options_of(request):
        return say("x")
    card, *moves = text_of(request).rpartition("You hold the ")[2].splitlines()[:-1]
    betting = "".join(move.split()[1][0] for move in moves)
    return say("bet" if table[betting]["JQK".index(card[0])] == "1" else "pass")


def adaptive(request, sign="They show the Jack."):
    """Plays loose once it remembers a hand with a bet of theirs and the `sign`."""
    hands = text_of(request).split("Episode")[1:-1]
    bluffer = any("They bet." in hand and sign in hand for hand in hands)
    return by_table(request, LOOSE if bluffer else MEMORYLESS)


def evaluate(agent, pool=PAPER_POOL, held_out=(), game=KUHN, log=None, rollout=None, **how):
    """`agent` is a scripted policy's name, or a sampler. `log` collects what is played."""
    rollout = {"episodes": 2, "memory": "history"} | (rollout or {})
    settings = freeze({"rollout": rollout, "eval": {"tasks": 256} | how})
    runner = MetaEpisodeRunner(game, settings, CODEC)

    def play(matchups):
        played = [finish(runner.play(matchup), agent) for matchup in matchups]
        if log is not None:
            log.append(played)
        return played

    contestant = Script(agent) if isinstance(agent, str) else AGENT
    return score(play, settings, game, contestant, parse_pool(pool), [*map(Script, held_out)])


def rows(evaluation, opponent="all"):
    return [row for row in evaluation.rows if row.opponent == opponent]


@pytest.mark.parametrize(
    "name",
    [
        "tiny_hanabi",
        "repeated_game(stage_game=matrix_pd(),num_repetitions=3)",
        "crazy_eights",
    ],
)
def test_wins_draws_and_losses_are_left_out_unless_the_game_is_zero_sum(name):
    evaluation = evaluate("random", ["random"], game=AnySpielGame(name), tasks=8)
    assert {(row.draws, row.losses) for row in evaluation.rows} == {(None, None)}
    assert all(0 < row.success < 1 for row in rows(evaluation))
    console = Console(width=80)
    with console.capture() as shown:
        console.print(evaluation)
    assert "success %" in shown.get() and "win/draw/loss" not in shown.get()


def test_wins_draws_and_losses_add_up():
    evaluation = evaluate("random", ["random"], game=AnySpielGame("matrix_rps"), tasks=16)
    for row in evaluation.rows:
        assert min(row.success, row.draws, row.losses) > 0
        assert row.success + row.draws + row.losses == pytest.approx(1)


def test_always_betting_scores_its_exact_value():
    evaluation = evaluate("always_bet", rollout={"episodes": 3})
    assert [(row.episode, row.n, row.stderr) for row in rows(evaluation)] == [
        (episode, 6**3 * 2 * 3, 0) for episode in (1, 2, 3)
    ]
    assert [row.score for row in rows(evaluation)] == pytest.approx([-7 / 60] * 3)
    assert evaluation.yardsticks.memoryless == pytest.approx([1 / 8] * 3)
    assert evaluation.yardsticks.best_possible == pytest.approx([1 / 8, 73 / 360, 257 / 1080])
    assert all(row.control is None for row in evaluation.rows)


def test_the_best_policy_without_memory_scores_an_eighth_and_gains_nothing():
    first, second = rows(evaluate(by_table))
    assert (first.score, second.score, second.control) == pytest.approx([1 / 8] * 3)
    assert second.gain == pytest.approx(0, abs=1e-12) and second.gain_stderr == 0
    assert first.control is None and first.gain is None


def test_the_pools_row_weighs_the_opponents_and_leaves_out_the_held_out():
    evaluation = evaluate("always_bet", ("conservative=3", "aggressive"), ["always_bet"])
    by_opponent = {row.opponent: row.score for row in evaluation.rows if row.episode == 1}
    expected = {"all": -1 / 24, "conservative": 0, "aggressive": -1 / 6, "always_bet": 0}
    assert by_opponent == pytest.approx(expected)


def test_the_seats_average_to_the_whole():
    evaluation = evaluate(by_table, memory_control=False)
    seats = [[row for row in evaluation.seat_rows if row.seat == seat] for seat in (0, 1)]
    assert seats[0][0].score != pytest.approx(seats[1][0].score)
    for whole, first, second in zip(evaluation.rows, *seats, strict=True):
        assert whole.score == pytest.approx((first.score + second.score) / 2)
        assert (whole.n, whole.control) == (first.n + second.n, None)
        assert whole.success + whole.draws + whole.losses == pytest.approx(1)


def test_pass_at_k_counts_a_success_in_any_episode_so_far():
    measured = rows(evaluate("always_bet", ["always_bet"], rollout={"episodes": 3}))
    assert [row.success for row in measured] == pytest.approx([1 / 2] * 3)
    assert [row.pass_at_k for row in measured] == pytest.approx([1 / 2, 3 / 4, 7 / 8])


def test_a_replayed_deal_has_its_own_yardstick():
    evaluation = evaluate("always_bet", rollout={"redeal": False})
    assert [row.n for row in rows(evaluation)] == [6 * 2 * 3] * 2
    assert evaluation.yardsticks.best_possible[1] == pytest.approx(23 / 60)


def test_stopping_on_success_scores_the_episodes_played_and_shows_no_yardstick():
    protocol = {"redeal": False, "stop_on_success": True, "episodes": 3}
    evaluation = evaluate("always_bet", ["always_bet"], rollout=protocol)
    assert [(row.n, row.score) for row in rows(evaluation)] == [(12, 0), (6, -2), (6, -2)]
    assert evaluation.to_json()["yardsticks"] == {}
    assert rows(evaluate("always_bet", rollout=protocol))[2].pass_at_k == pytest.approx(7 / 12)
    assert all(row.control is None for row in evaluate(by_table, rollout=protocol).rows)


def test_an_episode_that_nobody_reached_has_no_score():
    protocol = {"stop_on_success": True}
    evaluation = evaluate(lambda _: say("up two"), (), game=Ladder(), rollout=protocol, tasks=4)
    _, second = evaluation.rows
    assert (second.n, second.score, second.stderr, second.pass_at_k) == (0, None, None, 1)
    assert evaluation.seat_rows == () and second.draws is None
    json.dumps(evaluation.to_json(), allow_nan=False)
    assert "–" in printed(evaluation)


@pytest.mark.parametrize(
    ("agent", "pool", "how", "value"),
    [
        ("random", PAPER_POOL, {}, -1 / 4),
        (dice, PAPER_POOL, {"temperature": 1.0}, -1 / 4),
        ("always_bet", ["random"], {}, 3 / 8),
        ("always_bet", PAPER_POOL, {"episodes": 4}, -7 / 60),
    ],
    ids=["random script", "sampling model", "random opponent", "too many deals"],
)
def test_what_cannot_be_enumerated_is_sampled_with_an_honest_error(agent, pool, how, value):
    for row in rows(evaluate(agent, pool, memory_control=False, **how)):
        assert row.n == 256 * 2 * len(pool)
        assert 0 < row.stderr < 0.1 and abs(row.score - value) < 4 * row.stderr


def test_every_agent_and_opponent_meets_the_same_held_out_tasks():
    log = []
    evaluate("random", log=log, tasks=8)
    evaluate("always_bet", ["random"], log=log, tasks=8)
    matchups = [meta.matchup for played in log for meta in played]
    assert len({matchup.starts for matchup in matchups}) == 8
    assert all(matchup.held_out for matchup in matchups)


@pytest.fixture(scope="module")
def adapted():
    return evaluate(adaptive)


def test_using_memory_beats_the_yardstick_but_not_with_an_unrelated_memory(adapted):
    second = rows(adapted)[1]
    # One hand in twenty shows a bluff. Then loose play wins 1/2 more from the bluffer, but 1/40
    # less from the pool at large.
    assert second.score == pytest.approx(1 / 8 + 1 / 20 * 1 / 2)
    assert second.control == pytest.approx(1 / 8 - 1 / 20 * 1 / 40)
    assert second.gain == pytest.approx(second.score - second.control)
    assert second.stderr == second.gain_stderr == 0


def test_the_sampled_control_agrees_with_the_exact_one():
    agent, pool = (
        functools.partial(adaptive, sign=""),
        ["aggressive", "table:" + "/".join("0" * 12)],
    )
    exact, sampled = (rows(evaluate(agent, pool, temperature=each))[1] for each in (0, 1))
    assert exact.gain_stderr == 0
    assert sampled.gain > 3 * sampled.gain_stderr > 0
    assert abs(sampled.gain - exact.gain) < 4 * sampled.gain_stderr


def test_a_sampled_control_is_paired_so_a_policy_without_memory_gains_exactly_nothing():
    evaluation = evaluate(by_table, ["random"], tasks=32, rollout={"episodes": 3})
    assert [(row.gain, row.gain_stderr) for row in rows(evaluation)[1:]] == [(0, 0), (0, 0)]


def test_a_sampled_control_never_gets_the_memory_of_its_own_task():
    log = []
    evaluate(dice, (), game=Ladder(), log=log, tasks=2, rollout={"memory": "both"})
    (one, other), controls = log
    assert one.memories[2] != other.memories[2]
    assert [control.matchup.memory for control in controls] == [other.memories[2], one.memories[2]]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_opponent_has_no_control_since_it_adapts_too(temperature):
    evaluation = evaluate(by_table, ["mirror", "aggressive"], tasks=64, temperature=temperature)
    gains = {row.opponent: row.gain for row in evaluation.rows if row.episode == 2}
    assert gains == {"all": None, "mirror": None, "aggressive": pytest.approx(0, abs=1e-12)}


@pytest.mark.parametrize(("listed", "stderr", "controlled"), [(2, 0.5, True), (1, None, False)])
def test_a_short_list_of_held_out_tasks_is_played_once(listed, stderr, controlled):
    game = Ladder()
    game.held_out_tasks = listed
    first, second = evaluate(lambda _: say("up"), (), game=game).rows
    assert (first.n, first.stderr, second.control is not None) == (listed, stderr, controlled)


@pytest.mark.parametrize("rollout", [{"episodes": 1}, {"memory": "none"}])
def test_without_memory_there_is_no_control(rollout):
    assert all(row.control is None for row in evaluate(by_table, rollout=rollout).rows)


def printed(evaluation):
    console = Console(width=100, color_system=None)
    with console.capture() as capture:
        console.print(evaluation)
    return " ".join(capture.get().split())


def test_the_table_shows_scores_controls_and_yardsticks(adapted):
    first, second = rows(adapted)
    table = printed(adapted)
    assert f"agent {first.score:.3f} {second.score:.3f} " in table
    assert f"with unrelated memory – {second.control:.3f}" in table
    assert "best without memory 0.125 0.125 best possible 0.125 0.203" in table
    assert "against intermediate" in table
