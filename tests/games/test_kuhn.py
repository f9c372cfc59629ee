import collections
import itertools
import random
import subprocess
import sys

import numpy as np
import pytest

from mage_jax import IllegalAction, Opponent, Outcome, UserError
from mage_jax.games import kuhn, kuhn_tables
from mage_jax.games.kuhn_tables import DEALS, position
from tests.games.two_player import played, pool, uniform

GAME = kuhn.Kuhn()
PAPER = pool(GAME, kuhn.PAPER_POOL)
JACK, QUEEN, KING = range(3)
HALVES = (0.5,) * 12


def exactly(value):
    return pytest.approx(value, abs=1e-12)


def deal(first, second):
    return DEALS.index((first, second))


def bet_chance(table, view):
    return table[position(view.anchor[1:], int(view.anchor[0]))]


def endings(tables, seed, actions=(), chance=1.0):
    """Every finished episode between two tables, with its probability."""
    episode = played(GAME, seed, *actions)
    if (seat := episode.to_move()) is None:
        yield episode, chance
        return
    bets = bet_chance(tables[seat], episode.view(seat))
    for action, probability in (("pass", 1 - bets), ("bet", bets)):
        if probability:
            yield from endings(tables, seed, (*actions, action), chance * probability)


def mean(table, opponents, seats=(0, 1), field="score"):
    total = 0.0
    for (opponent, weight), seat, seed in itertools.product(opponents, seats, range(6)):
        tables = {seat: table, 1 - seat: opponent.probabilities}
        for episode, chance in endings(tables, seed):
            total += weight * chance * getattr(episode.outcome(seat), field)
    return total / 6 / len(seats)


def pure_tables(seat):
    """The 64 ways to play one seat without chance."""
    for bits in itertools.product((0, 1), repeat=6):
        yield bits[:3] + (0,) * 6 + bits[3:] if seat == 0 else (0,) * 3 + bits + (0,) * 3


def test_a_showdown_is_told_to_each_seat_in_its_own_words():
    episode = played(GAME, deal(KING, JACK), "pass", "bet", "bet")
    assert " ".join(episode.view(0).events) == (
        "You hold the King. You pass. They bet. You bet. They show the Jack. You win 2."
    )
    assert " ".join(episode.view(1).events) == (
        "You hold the Jack. They pass. You bet. They bet. They show the King. You lose 2."
    )
    assert episode.outcome(0) == Outcome(reward=10, score=2, success=True)
    assert episode.outcome(1) == GAME.forfeit == Outcome(reward=-10, score=-2, success=False)


@pytest.mark.parametrize(
    "betting", ["", "pass", "bet", "pass bet", "bet pass", "pass bet pass"], ids=repr
)
def test_the_other_card_is_hidden_without_a_showdown(betting):
    first = [played(GAME, deal(QUEEN, other), *betting.split()).view(0) for other in (JACK, KING)]
    second = [played(GAME, deal(other, QUEEN), *betting.split()).view(1) for other in (JACK, KING)]
    assert first[0] == first[1] and second[0] == second[1]


def test_the_seed_picks_the_deal():
    hands = [tuple(played(GAME, seed).view(seat) for seat in (0, 1)) for seed in range(12)]
    assert len(set(hands)) == GAME.deals == 6
    assert hands[:6] == hands[6:]


def test_only_pass_and_bet_are_legal_and_only_until_the_end():
    with pytest.raises(IllegalAction):
        played(GAME, 0, "call")
    with pytest.raises(IllegalAction):
        played(GAME, 0, "pass", "pass", "bet")


@pytest.mark.parametrize(
    ("name", "opens_with", "calls_with"),
    [
        ("conservative", {KING}, {KING}),
        ("aggressive", {JACK, QUEEN, KING}, {QUEEN, KING}),
        ("intermediate", {QUEEN, KING}, {KING}),
        ("always_bet", {JACK, QUEEN, KING}, {JACK, QUEEN, KING}),
    ],
)
def test_scripts(name, opens_with, calls_with):
    opponent = GAME.opponent(name)
    assert opponent.deterministic
    for seed, betting in itertools.product(range(6), ["", "pass", "bet", "pass bet"]):
        episode = played(GAME, seed, *betting.split())
        bets = DEALS[seed][episode.to_move()] in (calls_with if "bet" in betting else opens_with)
        assert opponent.act(episode, None) == ("bet" if bets else "pass")


@pytest.mark.parametrize("entry", range(12))
def test_the_order_of_a_table(entry):
    opponent = GAME.opponent("table:" + "/".join(str(int(each == entry)) for each in range(12)))
    bets = set()
    for seed, betting in itertools.product(range(6), ["", "pass", "bet", "pass bet"]):
        episode = played(GAME, seed, *betting.split())
        if opponent.act(episode, None) == "bet":
            bets.add((betting, DEALS[seed][episode.to_move()]))
    assert bets == {(["", "pass", "bet", "pass bet"][entry // 3], entry % 3)}


def test_a_table_samples_its_probabilities():
    opponent, rng = GAME.opponent("table:" + "/".join(["0.2"] * 12)), random.Random(0)
    bets = sum(opponent.act(played(GAME, 0), rng) == "bet" for _ in range(4000))
    assert not opponent.deterministic
    assert bets / 4000 == pytest.approx(0.2, abs=4 * (0.2 * 0.8 / 4000) ** 0.5)


def test_sampled_tables_all_differ_in_both_seats_and_never_change():
    tables = [GAME.opponent(f"sampled:{number}").probabilities for number in range(2000)]
    assert len({table[:3] for table in tables}) == len({table[3:6] for table in tables}) == 2000
    assert all(0 < jack < queen < king < 1 for jack, queen, king, *_ in tables)
    assert tables[0][:3] == pytest.approx((0.034867, 0.710928, 0.936311), abs=1e-6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("agressive", "Did you mean 'aggressive'"),
        ("x", "Choose from: aggressive, always_bet, conservative, equilibrium"),
        ("table:1/0", "12 probabilities"),
        ("table:" + "/".join(["1.5"] * 12), "12 probabilities"),
        ("table:" + "/".join(["nan"] * 12), "12 probabilities"),
        ("table", "12 probabilities"),
        ("sampled:one", "needs a whole number"),
        ("sampled:-1", "needs a whole number"),
    ],
)
def test_bad_opponent_names(name, message):
    with pytest.raises(UserError, match=message):
        GAME.opponent(name)


def test_values_of_scripted_policies_against_the_papers_pool():
    assert mean(HALVES, PAPER) == exactly(-1 / 4)
    assert mean((1,) * 12, PAPER) == exactly(-7 / 60)


def test_always_betting_wins_every_hand_that_can_be_won():
    winnable = 0.0
    for (opponent, weight), seat, seed in itertools.product(PAPER, (0, 1), range(6)):
        possible = endings({seat: HALVES, 1 - seat: opponent.probabilities}, seed)
        winnable += weight * any(episode.outcome(seat).success for episode, _ in possible) / 12
    assert winnable == exactly(7 / 12)
    assert mean((1,) * 12, PAPER, field="success") == exactly(7 / 12)


@pytest.mark.parametrize(
    ("name", "by_seat"),
    [
        ("conservative", (1 / 6, 1 / 3)),
        ("aggressive", (1 / 3, 1 / 3)),
        ("intermediate", (1 / 3, 1 / 6)),
    ],
)
def test_best_responses(name, by_seat):
    alone = [(GAME.opponent(name), 1.0)]
    best = [max(mean(table, alone, [seat]) for table in pure_tables(seat)) for seat in (0, 1)]
    assert best == exactly(by_seat)
    assert GAME.yardsticks(alone, 2, redeal=True).best_possible == exactly([sum(by_seat) / 2] * 2)


def test_yardsticks_of_the_papers_pool():
    fresh, replayed = (GAME.yardsticks(PAPER, 3, redeal) for redeal in (True, False))
    assert fresh.memoryless == exactly([1 / 8] * 3)
    assert replayed.memoryless == exactly([1 / 8] * 3)
    assert fresh.best_possible == exactly([1 / 8, 73 / 360, 257 / 1080])
    assert replayed.best_possible == exactly([1 / 8, 23 / 60, 23 / 60])


def test_memory_climbs_towards_being_told_the_opponent():
    told = sum(w * GAME.yardsticks([(each, 1)], 1, True).memoryless[0] for each, w in PAPER)
    assert told == exactly(11 / 40)
    gaps = [told - best for best in GAME.yardsticks(PAPER, 12, redeal=True).best_possible]
    assert len(gaps) == 12
    assert all(0 < later < 0.75 * earlier for earlier, later in itertools.pairwise(gaps))


def brute_force(hypotheses, seat, hands, redeal):
    """The best score in the last of `hands`, by trying all 64 tables in each.

    `hypotheses` maps (opponent's table, deal or None) to an unnormalised weight.
    """
    seen = collections.defaultdict(lambda: collections.defaultdict(float))
    scores = {}
    for (table, fixed), weight in hypotheses.items():
        for seed in range(6) if fixed is None else [fixed]:
            for episode, chance in endings({seat: HALVES, 1 - seat: table}, seed):
                view = episode.view(seat)
                own_moves = len(view.anchor[1 + seat :: 2])
                chance *= 2**own_moves / (6 if fixed is None else 1)
                seen[view][table, None if redeal else seed] += weight * chance
                scores[view] = episode.outcome(seat).score
    values = {
        view: brute_force(after, seat, hands - 1, redeal)
        if hands > 1
        else scores[view] * sum(after.values())
        for view, after in seen.items()
    }

    def follows(table, view):
        card, betting = int(view.anchor[0]), view.anchor[1:]
        moves = range(seat, len(betting), 2)
        return all(
            table[position(betting[:move], card)] == (betting[move] == "b") for move in moves
        )

    return max(
        sum(value for view, value in values.items() if follows(table, view))
        for table in pure_tables(seat)
    )


@pytest.mark.parametrize("redeal", [True, False])
def test_yardsticks_equal_brute_force_for_opponents_that_use_chance(redeal):
    entries = ["random=1", "table:.9/.1/.6/0/1/.3/.2/.8/1/.5/0/.7=2", "sampled:3=1"]
    opponents = pool(GAME, entries)
    prior = {(getattr(each, "probabilities", HALVES), None): w / 4 for each, w in opponents}
    expected = [sum(brute_force(prior, seat, n, redeal) for seat in (0, 1)) / 2 for n in (1, 2)]
    assert GAME.yardsticks(opponents, 2, redeal).best_possible == exactly(expected)


def test_a_large_pool_keeps_its_memoryless_yardstick_when_the_other_is_out_of_reach():
    opponents = pool(GAME, [f"sampled:{number}=1" for number in range(64)])
    short, long = (GAME.yardsticks(opponents, episodes, redeal=True) for episodes in (3, 20))
    assert short.memoryless[0] == short.best_possible[0] < short.best_possible[2]
    assert long.best_possible == ()
    assert long.memoryless == (short.memoryless[0],) * 20


@pytest.mark.parametrize("redeal", [True, False])
def test_yardsticks_take_one_pass_a_hand_over_the_same_few_beliefs(monkeypatch, redeal):
    passes, play_best = [], kuhn_tables._play_best

    def counted(seat, endings, gains):
        passes.append(len(gains))
        return play_best(seat, endings, gains)

    monkeypatch.setattr(kuhn_tables, "_play_best", counted)
    alone = pool(GAME, ["aggressive=1"])
    long = GAME.yardsticks(alone, 200, redeal).best_possible
    assert len(passes) == 2 * 200 and max(passes) < 20
    assert long[2:] == exactly([GAME.yardsticks(alone, 3, redeal).best_possible[2]] * 198)


def test_no_yardsticks_for_an_opponent_that_is_not_a_table():
    class Stranger(Opponent):
        def act(self, episode, rng):
            return "bet"

    assert GAME.yardsticks([*PAPER, (Stranger(), 1.0)], 3, redeal=True) is None


def as_policy(table):
    return lambda views: [[1 - bet_chance(table, view), bet_chance(table, view)] for view in views]


def test_exploitability():
    equilibrium = GAME.opponent("equilibrium")
    likeliest = [round(probability) for probability in equilibrium.probabilities]
    assert not equilibrium.deterministic
    assert 0 <= GAME.exploitability(as_policy(equilibrium.probabilities)) < 0.001
    assert GAME.exploitability(as_policy(likeliest)) == exactly(1 / 6)
    assert GAME.exploitability(uniform) == exactly(11 / 24)


def test_exploitability_of_float32_probabilities_equals_the_yardstick_against_that_table():
    table = np.random.default_rng(0).random(12)
    alone = pool(GAME, [f"table:{'/'.join(map(str, table))}=1"])
    rounded = GAME.exploitability(lambda views: np.float32(as_policy(table)(views)))
    assert rounded == pytest.approx(GAME.yardsticks(alone, 1, True).memoryless[0], abs=1e-6)


def test_two_player_games_do_not_import_jax():
    modules = "kuhn, leduc, tictactoe, checks"
    code = f"import sys; from mage_jax.games import {modules}\n"
    code += "from mage_jax.games.openspiel import any_game, boards\n"
    code += "assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
