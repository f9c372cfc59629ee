import dataclasses
import itertools
import random

import pytest

from mage_jax import Episode, Game, IllegalAction, Opponent, Outcome, UserError, View
from mage_jax.games.checks import check_game, quick_check
from mage_jax.games.registry import load_game


class Race(Episode):
    """Two seats step 1 or 2 towards a goal, and a die is rolled for show. It has no faults."""

    def __init__(self, game, seed):
        self.game, self.rng, self.steps, self.events = game, random.Random(seed), [], ["Go."]

    def to_move(self):
        return None if sum(self.steps) >= 5 else len(self.steps) % self.game.seats

    def view(self, seat):
        return View(tuple(self.events), "", ("1", "2"), str(sum(self.steps)))

    def play(self, action):
        if action not in ("1", "2"):
            raise IllegalAction(action)
        self.steps.append(int(action))
        self.events.append(f"Step {action}, die {self.roll()}.")

    def roll(self):
        return self.rng.randrange(6)

    def outcome(self, seat):
        score = 0 if self.to_move() is not None else 1 - 2 * ((len(self.steps) + seat) % 2)
        return Outcome(score, score, score > 0)


class RaceGame(Game):
    rules = "Race to 5."
    max_turns = 5
    seats = 2
    forfeit = Outcome(-1, -1)

    def __init__(self, episode=Race, **attributes):
        self.episode = episode
        vars(self).update(attributes)

    def start(self, seed, held_out):
        return self.episode(self, seed)


def viewing(**changes):
    """A race whose views have these fields changed, each to a function of the episode."""

    class Changed(Race):
        def view(self, seat):
            fields = {name: change(self) for name, change in changes.items()}
            return dataclasses.replace(super().view(seat), **fields)

    return Changed


class Unseeded(Race):
    def roll(self):
        return random.randrange(6)


class OneGenerator(Race):
    def __init__(self, game, seed):
        super().__init__(game, seed)
        game.rng = random.Random(seed)

    def roll(self):
        return self.game.rng.randrange(6)


class OneLog(Race):
    def __init__(self, game, seed):
        super().__init__(game, seed)
        game.log = self.events

    def view(self, seat):
        return dataclasses.replace(super().view(seat), events=tuple(self.game.log))


class LogsFirst(Race):
    def play(self, action):
        self.events.append("A try.")
        super().play(action)


class RollsFirst(Race):
    def play(self, action):
        self.roll()
        super().play(action)


class TrustsItsInput(Race):
    def play(self, action):
        super().play(str(int(action)))


class Endless(Race):
    def to_move(self):
        return len(self.steps) % self.game.seats


class MissesAnExactFinish(Race):
    def to_move(self):
        return len(self.steps) % 2 if 5 in itertools.accumulate(self.steps) else super().to_move()


class ThirdSeat(Race):
    def to_move(self):
        return 2


class NotANumber(Race):
    def outcome(self, seat):
        return Outcome(float("nan"))


class Crashes(Race):
    def roll(self):
        return 1 // (3 - len(self.steps))


class TakesAnyText(Race):
    def play(self, action):
        super().play(action if action == "2" else "1")


class RemembersItsLastViewer(Race):
    def view(self, seat):
        self.game.viewed = self
        return super().view(seat)

    def roll(self):
        return int(self.game.viewed is self)


class ShowsOnlyTheMover(Race):
    def view(self, seat):
        assert self.to_move() in (seat, None)
        return super().view(seat)


class RunsOut(Race):
    def roll(self):
        return next(iter(()))


class Guessed(Race):
    """Has open actions, and half of its guesses are wrong."""

    def view(self, seat):
        return dataclasses.replace(super().view(seat), actions=())

    def random_action(self, rng):
        return rng.choice("1234")


class LogsWrongGuesses(Guessed):
    def play(self, action):
        if action == "3":
            self.events.append("Too far.")
        super().play(action)


class ForgetsToGuess(Guessed):
    def random_action(self, rng):
        rng.choice("12")


@pytest.mark.parametrize(
    "game",
    [RaceGame(), RaceGame(seats=1), RaceGame(Endless, seats=1), RaceGame(TakesAnyText)],
    ids=["two seats", "one seat", "a task cut off by max_turns", "free text"],
)
def test_sound_games_pass(game):
    assert check_game(game) is None


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (Unseeded, r"not deterministic.*view\(0\).events was"),
        (OneGenerator, "share state; one went differently with others in progress"),
        (OneLog, "share state; playing one changed another"),
        (LogsFirst, r"illegal action changed the episode, in play\(''\)"),
        (RollsFirst, "illegal action changed the episode"),
        (TrustsItsInput, r"play\(''\) raised ValueError.*raise mage_jax.IllegalAction"),
        (Endless, "never ends"),
        (MissesAnExactFinish, "never ends"),
        (ThirdSeat, "returned 2, but seats is 2"),
        (NotANumber, "finite numbers"),
        (Crashes, r"roll\(\) raised ZeroDivisionError.*test_checking.py, line \d+"),
        (lambda game, seed: None, "must return a mage_jax.Episode"),
        (viewing(actions=lambda race: ("1", "2", "3")), "lists '3', but play.. calls it illegal"),
        (viewing(actions=lambda race: ("go on", "Goon")), "differ beyond case and spaces"),
        (viewing(events=lambda race: (race.events[-1],)), "Events were rewritten"),
        (viewing(events=lambda race: "Go."), "events must be a tuple or list of strings"),
        (viewing(events=lambda race: ()), "ended with no events"),
        (viewing(situation=lambda race: 3), "situation must be a string"),
        (viewing(situation=lambda race: str(race.rng.random())), "Looking at an episode changed"),
        (RunsOut, r"roll\(\) raised StopIteration.*test_checking.py"),
        (LogsWrongGuesses, r"illegal action changed the episode, in play\('3'\)"),
        (ForgetsToGuess, "random_action.. must return a string"),
    ],
)
def test_broken_episodes(episode, message):
    with pytest.raises(UserError, match=message):
        check_game(RaceGame(episode))


@pytest.mark.parametrize(
    "episode",
    [Unseeded, OneGenerator, OneLog, RemembersItsLastViewer, ThirdSeat, NotANumber, Crashes],
)
def test_both_checks_refuse_what_would_spoil_a_run(episode):
    with pytest.raises(UserError):
        quick_check(RaceGame(episode), can_stall=False)
    with pytest.raises(UserError):
        check_game(RaceGame(episode))


@pytest.mark.parametrize(
    "episode",
    [
        LogsFirst,
        TrustsItsInput,
        Endless,
        ShowsOnlyTheMover,
        LogsWrongGuesses,
        viewing(events=lambda race: (race.events[-1],)),
        viewing(situation=lambda race: str(race.rng.random())),
    ],
)
def test_the_quick_check_lets_lesser_faults_pass(episode):
    assert quick_check(RaceGame(episode), can_stall=True) is None
    with pytest.raises(UserError):
        check_game(RaceGame(episode))


def test_the_quick_check_cuts_a_long_episode_short():
    assert quick_check(RaceGame(Endless, max_turns=10**9), can_stall=True) is None


def test_a_forfeit_that_pays_is_only_a_warning_where_no_seat_can_stall(caplog):
    quick_check(RaceGame(forfeit=Outcome()), can_stall=False)
    assert "With free text, this would be refused. Stalling would pay" in caplog.text


def test_the_message_says_how_to_reproduce_the_fault():
    where = r"^RaceGame: .* Seen after start\(0, held_out=False\) and the actions \['\d', '\d'\]"
    with pytest.raises(UserError, match=where):
        check_game(RaceGame(Crashes))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"rules": " "}, "rules is ' '. Set it to the text"),
        ({"max_turns": 0}, "max_turns is 0"),
        ({"max_turns": 1}, "max_turns is too low"),
        ({"seats": 0}, "seats is 0. Set it to how many play"),
        ({"forfeit": -1}, "forfeit is -1"),
        ({"forfeit": Outcome()}, "Stalling would pay"),
        ({"held_out_tasks": 0}, "held_out_tasks is 0"),
        ({"deals": 4}, "seeds that are 4 apart went differently"),
    ],
)
def test_wrong_attributes(attributes, message):
    with pytest.raises(UserError, match=message):
        check_game(RaceGame(**attributes))


@pytest.mark.parametrize("name", ["rules", "max_turns"])
def test_missing_attributes(name, monkeypatch):
    monkeypatch.delattr(RaceGame, name)
    with pytest.raises(UserError, match=f"RaceGame.{name} is missing"):
        check_game(RaceGame())


def opponent(act, deterministic=False):
    members = {"act": staticmethod(act), "deterministic": deterministic}
    return type("Rival", (Opponent,), members)()


MOVES = itertools.cycle("122")


def moves_itself(episode, rng):
    episode.play("1")
    return "1"


@pytest.mark.parametrize(
    ("rival", "message"),
    [
        (opponent(lambda episode, rng: "3"), "'Rival' played the illegal action '3'"),
        (opponent(lambda episode, rng: 1), "'Rival' returned 1"),
        (opponent(lambda episode, rng: rng.choice("12"), True), "deterministic to False"),
        (opponent(lambda episode, rng: random.choice("12")), "no randomness but rng"),
        (opponent(lambda episode, rng: next(MOVES)), "keep no state"),
        (opponent(moves_itself), "'Rival' changed the episode"),
        ("nobody", "Unknown opponent 'nobody'"),
        (Opponent, "a name or an Opponent instance"),
    ],
)
def test_broken_opponents(rival, message):
    with pytest.raises(UserError, match=message):
        check_game(RaceGame(), [rival])


def test_misuse():
    with pytest.raises(UserError, match="needs an instance"):
        check_game(RaceGame)
    with pytest.raises(UserError, match="one seat"):
        check_game(RaceGame(seats=1), ["random"])


@pytest.mark.parametrize(
    ("name", "opponents"),
    [
        ("kuhn", "conservative aggressive intermediate always_bet equilibrium sampled:7 random"),
        ("leduc", "conservative aggressive intermediate always_call thresholds:3/2/4/3/.5"),
        ("tictactoe", "mcts:2 mcts:20 order:402681357 perfect"),
        ("connect_four", "mcts:5 order:4352617"),
    ],
)
def test_built_in_games_conform(name, opponents):
    assert check_game(load_game(name, {}), opponents.split()) is None
