import collections
import random

import pytest

from mage_jax import IllegalAction, Outcome, UserError
from mage_jax.games import leduc
from mage_jax.games.registry import load_opponent
from tests.games.two_player import played, uniform

GAME = leduc.Leduc()


def cards(seed, first_round=("call", "call")):
    """The first seat's, the second seat's and the shared card, as in "KJQ"."""
    episode = played(GAME, seed, *first_round)
    sentences = [episode.view(0).events[0], episode.view(1).events[0], episode.view(0).events[-1]]
    return "".join(sentence.split()[-1][0] for sentence in sentences)


SEEDS = {cards(seed): seed for seed in range(400)}


def test_a_showdown():
    episode = played(GAME, SEEDS["JKJ"], "raise", "call", "call", "raise", "call")
    assert " ".join(episode.view(0).events) == (
        "You hold the Jack. You raise. They call. The shared card is the Jack. "
        "You call. They raise. You call. They show the King. You win 7."
    )
    assert episode.outcome(0) == Outcome(reward=7, score=7, success=True)
    assert episode.view(1).events[-2:] == ("They show the Jack.", "You lose 7.")


def test_equal_cards_split_the_pot():
    episode = played(GAME, SEEDS["QQK"], *["call"] * 4)
    assert episode.view(0).events[-1] == "You split the pot."
    assert episode.outcome(0) == Outcome()


def test_a_forfeit_is_the_largest_loss():
    episode = played(GAME, SEEDS["JKQ"], *["raise", "raise", "call"] * 2)
    assert episode.outcome(0) == GAME.forfeit == Outcome(reward=-13, score=-13, success=False)


def test_the_other_card_is_hidden_without_a_showdown():
    line = ["raise", "call", "call", "raise", "fold"]
    for length in range(len(line) + 1):
        views = {
            played(GAME, SEEDS[deal], *line[:length]).view(0) for deal in ("QJK", "QQK", "QKK")
        }
        assert len(views) == 1


def test_folding_needs_a_bet_and_a_round_has_two_raises():
    assert played(GAME, 0).view(0).actions == ("call", "raise")
    assert played(GAME, 0, "raise", "raise").view(0).actions == ("fold", "call")
    assert played(GAME, 0, "raise", "raise").view(0).situation == "The pot is 8."
    with pytest.raises(IllegalAction):
        played(GAME, 0, "fold")


def test_the_cards_do_not_depend_on_the_betting():
    for seed in range(50):
        assert cards(seed) == cards(seed, ("call", "raise", "raise", "call"))


def test_the_deal_is_fair():
    counts = collections.Counter(cards(seed) for seed in range(3000))
    expected = {deal: 3000 * (8 if len(set(deal)) == 3 else 4) / 120 for deal in counts}
    assert len(counts) == 24
    chi_squared = sum((counts[deal] - expected[deal]) ** 2 / expected[deal] for deal in counts)
    assert chi_squared < 49.7  # The 99.9th percentile for 23 degrees of freedom.


@pytest.mark.parametrize(
    ("deal", "line", "action"),
    [
        ("KJQ", "", "raise"),
        ("QJK", "", "call"),
        ("JQK", "raise", "call"),
        ("QJK", "raise", "fold"),
        ("KJQ", "raise raise", "call"),
        ("KJQ", "call call", "call"),
        ("JKJ", "call call", "raise"),
        ("JKQ", "call call raise", "call"),
        ("JQK", "call call raise", "fold"),
    ],
)
def test_thresholds(deal, line, action):
    opponent = GAME.opponent("thresholds:3/2/4/3/0")
    assert opponent.deterministic
    assert opponent.act(played(GAME, SEEDS[deal], *line.split()), None) == action


@pytest.mark.parametrize("name", ["thresholds:5/5/5/5/0.25", "equilibrium"])
def test_opponents_sample_their_probabilities(name):
    opponent, rng, episode = GAME.opponent(name), random.Random(0), played(GAME, SEEDS["QJK"])
    equilibrium = leduc.equilibrium_policy()[episode.view(0).anchor][2]
    raises = sum(opponent.act(episode, rng) == "raise" for _ in range(4000)) / 4000
    assert not opponent.deterministic
    assert raises == pytest.approx(equilibrium if name == "equilibrium" else 0.25, abs=0.03)


@pytest.mark.parametrize("argument", ["", "3/2/4/3", "0/2/4/3/0", "3/2/4/3/2", "3.5/2/4/3/0"])
def test_bad_thresholds(argument):
    with pytest.raises(UserError, match="four strengths from 1 to 5"):
        GAME.opponent(f"thresholds:{argument}")


def test_exploitability():
    def equilibrium(views):
        assert len({view.events for view in views}) == len(views) == 288
        tables = [leduc.equilibrium_policy()[view.anchor] for view in views]
        return [[table[action] for action in sorted(table)] for table in tables]

    assert 0 <= GAME.exploitability(equilibrium) < 0.003
    # Half of the NashConv of uniform play in Leduc poker with suits, 4.7472.
    assert GAME.exploitability(uniform) == pytest.approx(1709 / 720, abs=1e-12)


def test_a_scripts_exploitability_comes_from_its_own_probabilities():

    def exploitability(name):
        return GAME.exploitability(load_opponent(GAME, name))

    assert exploitability("equilibrium") < 0.003
    assert exploitability("random") == pytest.approx(2.374, abs=1e-3)
    # Bluffing every time is the same as counting every hand as strong.
    assert exploitability("thresholds:5/5/5/5/1") == exploitability("thresholds:1/1/1/1/0")
