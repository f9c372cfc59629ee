import logging
import random

import numpy as np
import pytest

from mage_jax import IllegalAction, Outcome, UserError, check_game
from mage_jax.games.adapters.gymnasium import GymnasiumGame, as_text, describe_actions
from mage_jax.games.episodes import random_moves
from mage_jax.games.registry import load_game
from tests.games.two_player import played

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces
GUESSING = "game:GuessTheNumber-v0-easy"


def gym(name, **options):
    return load_game("gymnasium", {"name": name, **options})


@pytest.fixture
def gem():
    """The first adapter to import GEM must undo what that does to logging."""
    before = list(logging.getLogger().handlers), logging.getLogger().level
    try:
        gym(GUESSING)
    except UserError as error:
        if "is an extra" not in str(error):
            raise
        pytest.skip(str(error))
    assert (logging.getLogger().handlers, logging.getLogger().level) == before
    return pytest.importorskip("gem")


@pytest.mark.parametrize("name", ["Blackjack-v1", "CartPole-v1", "Pendulum-v1"])
def test_conformance(name):
    check_game(gym(name, max_turns=2))


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CartPole-v1", "Taxi-v4"])
def test_the_score_is_the_sum_of_gymnasiums_own_rewards(name):
    game, env = gym(name), gymnasium.make(name)
    episode = game.start(5, False)
    env.reset(seed=5)
    steps = [env.step(int(move.action)) for move in random_moves(game, episode, random.Random(0))]
    assert [any(step[2:4]) for step in steps] == [False] * (len(steps) - 1) + [True]
    assert episode.outcome(0).score == sum(step[1] for step in steps)
    assert episode.view(0).events[-1] == f"You see {as_text(steps[-1][0])}."


def test_discrete_actions_are_listed_under_their_names():
    game = gym("FrozenLake-v1", actions="left,down,right,up", arguments={"is_slippery": False})
    assert played(game, 0).view(0).actions == ("left", "down", "right", "up")
    episode = played(game, 0, "down", "down", "right", "right", "down", "right")
    assert (episode.to_move(), episode.outcome(0)) == (None, Outcome(1, 1, True))


def test_a_mask_narrows_the_list():
    mask = gymnasium.make("Taxi-v4").reset(seed=1)[1]["action_mask"]
    assert played(gym("Taxi-v4"), 1).view(0).actions == tuple(map(str, np.flatnonzero(mask)))


def bits(*values):
    return np.array(values, np.int8)


class Masked(gymnasium.Env):
    """Gives each of `masks` in turn, and ends on the last."""

    observation_space = spaces.Discrete(2)

    def __init__(self, space, masks, method):
        self.action_space, self.masks, self.method = space, list(masks), method
        if method:
            self.action_masks = lambda: self.masks[0]

    def info(self):
        return {} if self.method else {"action_mask": self.masks[0]}

    def reset(self, seed=None, options=None):
        return 0, self.info()

    def step(self, action):
        assert self.action_space.contains(action)
        del self.masks[0]
        return 1, 0.0, len(self.masks) == 1, False, self.info()


@pytest.fixture
def masked(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Masked-v0", Masked)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    def start(space, *masks, method=False, actions=()):
        arguments = {"space": space, "masks": [*masks, "never read"], "method": method}
        return GymnasiumGame(spec.id, actions=actions, arguments=arguments).start(0, False)

    return start


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3, start=-1), bits(1, 0, 1)),
        (spaces.Discrete(3, start=-1), bits(0, 0, 0)),
        (spaces.Discrete(2000), bits(*[0] * 1998, 1, 1)),
        (spaces.MultiDiscrete([3, 2], start=[1, -1]), (bits(1, 0, 1), bits(0, 1))),
        (spaces.MultiDiscrete([2, 2]), (bits(1, 1), bits(0, 0))),
        (spaces.MultiDiscrete([[2, 1], [1, 3]]), ((bits(1, 1), bits(1)), (bits(1), bits(0, 1, 1)))),
        (spaces.MultiBinary(2), bits(0, 2)),
        (spaces.MultiBinary([2, 2]), bits([1, 2], [0, 2])),
        (spaces.MultiBinary(12), bits(*[1] * 11, 2)),
    ],
)
def test_a_mask_lists_the_actions_that_gymnasium_samples_under_it(masked, space, mask):
    space.seed(0)
    episode = masked(space, mask)
    assert set(episode.view(0).actions) == {as_text(space.sample(mask)) for _ in range(100)}
    episode.play(episode.view(0).actions[-1])
    assert episode.to_move() is None


@pytest.mark.parametrize("method", [False, True])
@pytest.mark.parametrize(
    ("space", "mask", "actions"),
    [
        (spaces.Discrete(3), [True, False, True], ("0", "2")),
        (spaces.MultiDiscrete([3, 2]), [1, 0, 1, 0, 1], ("[0, 1]", "[2, 1]")),
        (spaces.MultiBinary(3), [1, 0, 1, 1, 0, 1], ("[0, 0, 1]", "[0, 1, 1]")),
        (spaces.MultiDiscrete([3, 2]), [1, 0, 0, 0, 0, 1], ("[0, 0]", "[2, 1]")),
    ],
)
def test_a_flat_mask_is_obeyed_in_its_own_turn(masked, space, mask, actions, method):
    episode = masked(space, [1] * len(mask), mask, method=method)
    everything = episode.view(0).actions
    episode.play(everything[0])
    assert episode.view(0).actions == actions
    with pytest.raises(IllegalAction):
        episode.play(min(set(everything) - set(actions)))


def test_a_mask_holds_for_actions_that_are_too_many_to_list(masked):
    episode = masked(spaces.MultiDiscrete([2, 2000]), ([0, 1], [1] * 2000))
    assert not episode.view(0).actions
    with pytest.raises(IllegalAction):
        episode.play("0, 7")
    assert all(episode.random_action(random.Random(n)).startswith("[1, ") for n in range(20))
    episode.play("1, 7")


def test_a_mask_narrows_named_actions(masked):
    assert masked(spaces.Discrete(2), [0, 1], actions=["a", "b"]).view(0).actions == ("b",)
    assert masked(spaces.Box(0, 1), [0, 1], actions=["0", "1"]).view(0).actions == ("1",)
    with pytest.raises(UserError, match="allows nothing"):
        masked(spaces.Discrete(2000), [1] + [0] * 1999, actions=["5", "6"])


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)])
def test_four_flags_for_two_pairs_are_ambiguous_unless_they_come_as_sb3s(masked, space):
    with pytest.raises(UserError, match="ambiguous"):
        masked(space, [1, 0, 0, 1])
    assert masked(space, [1, 0, 0, 1], method=True).view(0).actions == ("[0, 1]",)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3), [1, 0]),
        (spaces.Discrete(3), [0, 1, 2]),
        (spaces.Discrete(3), ["a", "b", "c"]),
        (spaces.MultiDiscrete([3, 2]), ([1, 0], [1, 0, 1])),
        (spaces.MultiDiscrete([3, 2]), 1),
        (spaces.MultiBinary(3), [0, 1, 3]),
        (spaces.Box(0, 1), [1]),
    ],
)
def test_a_mask_that_fits_no_form_is_refused(masked, space, mask):
    with pytest.raises(UserError, match="does not fit"):
        masked(space, mask)


def test_open_numbers_are_held_to_their_space():
    box = describe_actions(gymnasium.spaces, gymnasium.spaces.Box(-1, 1, (2,)), ())
    assert not box.listed and box.parse("[0.5, -1e0]").tolist() == [0.5, -1]
    for text in ("", "0.5", "2, 0", "1e999 0"):
        with pytest.raises(IllegalAction):
            box.parse(text)
    pairs = describe_actions(gymnasium.spaces, gymnasium.spaces.MultiDiscrete([2, 2]), ())
    assert list(pairs.listed) == ["[0, 0]", "[0, 1]", "[1, 0]", "[1, 1]"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "FrozenLake"}, "Did you mean 'FrozenLake-v1'"),
        ({"name": "no_such_package:Maze-v0"}, "No module named 'no_such_package'"),
        ({"name": "FrozenLake-v1", "actions": "left,right"}, "2 names for 4 actions"),
        ({"name": "FrozenLake-v1", "arguments": {"slippery": 0}}, "unexpected keyword argument"),
        ({"name": "Pendulum-v1", "actions": "-1,9"}, "'9', which is not in"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        load_game("gymnasium", options)


@pytest.mark.parametrize("name", ["game:GuessTheNumber-v0-hard", "game:Game2048-v0-easy"])
def test_a_gem_game_gives_its_own_rewards_beside_another_episode(gem, name):
    game = gym(name)
    episode, actions = game.start(5, False), []
    beside = random_moves(game, game.start(6, False), random.Random(1))
    for move in random_moves(game, episode, random.Random(0)):
        actions.append(move.action)
        next(beside, None)
    env = gem.make(name)
    env.reset(5)
    steps = [env.step(action) for action in actions]
    assert len(steps) > 1 and any(steps[-1][2:4])
    assert episode.outcome(0).score == sum(step[1] for step in steps)
    assert steps[-1][0].strip("\n") == episode.view(0).events[-1]


def test_a_gem_game_conforms_and_takes_an_action_without_its_box(gem):
    check_game(game := gym(GUESSING))
    bare, boxed = (played(game, 0, action).view(0) for action in ("3", r"\boxed{3}"))
    assert bare.events[-1] == boxed.events[-1] and "number" in bare.events[-1]


@pytest.mark.parametrize("name", ["game:Wordle-v0-easy", "game:Hangman-v0-easy", "math:GSM8K"])
def test_a_gem_game_that_downloads_is_refused(gem, name, monkeypatch):
    monkeypatch.delattr(gem, "make")  # Were the refusal to fail, nothing would be loaded.
    with pytest.raises(UserError, match=r"download.*allow_network"):
        gym(name)
