import pyspiel
import pytest

from mage_jax import Outcome, UserError, View
from mage_jax.config.settings import Settings
from mage_jax.games.checks import check_game
from mage_jax.games.openspiel.any_game import AnySpielGame
from mage_jax.games.registry import load_game
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.rehearsal import rehearse
from tests.games.two_player import match, played

TURN_BASED = [
    kind.short_name
    for kind in pyspiel.registered_games()
    if kind.default_loadable
    and kind.dynamics == pyspiel.GameType.Dynamics.SEQUENTIAL
    and kind.min_num_players <= 2 <= kind.max_num_players
]


@pytest.mark.parametrize("name", TURN_BASED)
def test_every_turn_based_game_opens_alike_for_one_seed(name):
    game = AnySpielGame(name)
    one, other = played(game, 7), played(game, 7)
    for episode in (one, other):
        episode.play(episode.view(episode.to_move()).actions[-1])
    assert [one.view(seat) for seat in (0, 1)] == [other.view(seat) for seat in (0, 1)]


@pytest.mark.parametrize(
    "name",
    [
        "hex(board_size=3)",
        "pig(winscore=6)",
        "liars_dice",
        "matrix_pd",
        "catch",
        "tiny_hanabi",
        "kuhn_poker(players=3)",
        "negotiation(enable_utterances=False,num_items=1)",
        "turn_based_simultaneous_game(game=matrix_rps())",
    ],
)
def test_conformance_of_each_kind_of_game(name):
    game = AnySpielGame(name)
    opponents = ["mcts:5"] if game.perfect_information else ["random"]
    check_game(game, opponents if game.seats > 1 else [])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(TURN_BASED) - {"bridge_uncontested_bidding"}))
def test_conformance_of_every_game(name):
    """The one left out solves bridge hands for seconds at the end of every episode."""
    check_game(AnySpielGame(name))


def test_a_game_of_perfect_information_shows_both_seats_moves_and_the_legal_ones():
    game = load_game("open_spiel", {"name": "nim(pile_sizes=1;2)", "rules": "Nim.", "max_turns": 4})
    assert (game.rules, game.max_turns) == ("Nim.", 4)
    episode = played(game, 0, "pile:2, take:2;")
    assert episode.view(1) == View(
        events=("You are player 1.", "They play pile:2, take:2;."),
        situation="(1): 1 0\nLegal moves: pile:1, take:1;",
        actions=("pile:1, take:1;",),
        anchor="1\n(1): 1 0",
    )
    episode.play("pile:1, take:1;")
    assert episode.view(0).events[-1] == "You score 1."
    assert episode.outcome(0) == Outcome(reward=10, score=1, success=True)
    assert episode.outcome(1) == game.forfeit


def test_hidden_moves_stay_hidden():
    game = AnySpielGame("phantom_ttt")
    assert len({played(game, 0, move).view(1) for move in played(game, 0).view(0).actions}) == 1


def test_dark_hex_does_not_count_the_other_seats_hidden_tries():
    game = AnySpielGame("dark_hex")
    assert played(game, 0, "a1", "b2").view(0) == played(game, 0, "a1", "a1", "b2").view(0)


@pytest.mark.parametrize("name", ["matrix_rps", "goofspiel(num_cards=3,players=3)", "oshi_zumo"])
def test_a_simultaneous_move_stays_hidden_until_all_have_moved(name):
    game = AnySpielGame(name)
    first_moves = played(game, 0).view(0).actions
    assert len(first_moves) > 1
    assert len({played(game, 0, move).view(1) for move in first_moves}) == 1


def test_a_long_game_is_probed_only_so_far():
    game = AnySpielGame("chess")
    probed = rehearse(game, Prompter(game, Settings()), 256)
    assert 500 < len(probed) < 10_000  # All 256 games have about 90,000 turns.


def test_hidden_dice_stay_hidden():
    episodes = [played(AnySpielGame("liars_dice"), seed, "1-2") for seed in range(300)]
    assert len({(episode.view(0), episode.view(1)) for episode in episodes}) == 36
    assert len({episode.view(1) for episode in episodes}) == 6


def test_history_keeps_what_a_seat_learned_of_hidden_moves():
    episode = played(AnySpielGame("kuhn_poker"), 0, "Bet", "Pass")
    assert episode.view(0).events[-2].endswith("bp")
    assert episode.outcome(0) == Outcome(reward=5, score=1, success=True)


def test_the_seed_reaches_draws_that_openspiel_makes_itself():
    game = AnySpielGame("negotiation")
    assert len({played(game, seed).view(0) for seed in (1, 2, 3, 1, 2, 3)}) == 3


def test_moves_that_differ_only_in_case_get_a_number():
    episode = played(AnySpielGame("chess"), 0, "d3", "b5", "a3", "b4", "Bd2", "h6", "h3", "h5")
    for move in ("c3", "h4", "Ra2", "bxc3"):
        episode.play(move)
    assert episode.to_move() == 1  # OpenSpiel seats White second.
    captures = [move for move in episode.view(1).actions if move.lower().startswith("bxc3")]
    assert [move.lower() for move in captures] == ["bxc3", "bxc3 (2)"]


def test_tree_search_beats_random_play():
    game = AnySpielGame("hex(board_size=4)")
    assert sum(match(game, "mcts:100", "random", seed).outcome(0).success for seed in range(10)) > 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "otello"}, "Did you mean 'othello'"),
        ({"name": ""}, "Choose from: "),
        ({"name": "hex(bord_size=3)"}, "Did you mean 'board_size'"),
        ({"name": "othello(size=3)"}, "has no parameters"),
        ({"name": "hex(board_size=big)"}, "cannot load .* Wrong type for parameter board_size"),
        ({"name": "hex("}, "cannot load .* closing bracket"),
        ({"name": "misere"}, "cannot load .* Missing parameter game"),
        ({"name": "connect_four(rows=0)"}, "cannot load 'connect_four"),
        ({"name": "hex(board_size=0)"}, "cannot load 'hex"),
        ({"name": "hex(board_size=1000)"}, "cannot load 'hex"),
        ({"name": "efg_game"}, r"from a file: efg_game\(filename=PATH\)"),
        ({"name": "mfg_crowd_modelling"}, "mean-field"),
        ({"name": "misere(game=negotiation())"}, "no seed controls"),
        ({"name": "hex", "max_turns": 0}, "whole number from 1"),
    ],
)
def test_games_that_cannot_be_played(options, message):
    with pytest.raises(UserError, match=message):
        load_game("open_spiel", options)


def test_tree_search_is_refused_where_it_would_cheat():
    with pytest.raises(UserError, match="would see what Kuhn Poker hides"):
        AnySpielGame("kuhn_poker").opponent("mcts:10")
    with pytest.raises(UserError, match="Choose from: random"):
        AnySpielGame("kuhn_poker").opponent("x")
