"""A penalty kick against a creature of habit. One kick is a guess; the next need not be."""

import random

from mage_jax import Episode, Game, IllegalAction, Opponent, Outcome, UserError, View

SIDES = ("left", "middle", "right")
STRIKER, KEEPER = 0, 1


class Penalties(Game):
    rules = (
        "A penalty kick. The striker and the keeper each pick left, middle or right, unseen. "
        "The keeper wins if they pick the same, and the striker if not."
    )
    seats = 2
    max_turns = 3  # One to move, and two to spare for invalid responses.
    forfeit = Outcome(reward=-1, score=-1)

    def start(self, seed: int, held_out: bool) -> Episode:
        return Kick()

    def opponent(self, name: str) -> Opponent:
        if name not in SIDES:
            raise UserError(f"Unknown opponent '{name}'. Choose left, middle, right or random.")
        return Habit(name)


class Kick(Episode):
    def __init__(self) -> None:
        self.picks: list[str] = []

    def to_move(self) -> int | None:
        return len(self.picks) if len(self.picks) < 2 else None

    def play(self, action: str) -> None:
        if action not in SIDES:
            raise IllegalAction(action)
        self.picks.append(action)

    def view(self, seat: int) -> View:
        role = "You are the striker." if seat == STRIKER else "You are the keeper."
        events = [role]
        if self.to_move() is None:  # Until now, the keeper must not see where the ball is going.
            events += [f"You go {self.picks[seat]}.", f"They go {self.picks[1 - seat]}."]
            events.append("Goal!" if self.outcome(STRIKER).success else "Saved!")
        return View(tuple(events), situation="", actions=SIDES, anchor=role)

    def outcome(self, seat: int) -> Outcome:
        if self.to_move() is not None:
            return Outcome()
        winner = KEEPER if self.picks[STRIKER] == self.picks[KEEPER] else STRIKER
        points = 1 if seat == winner else -1
        return Outcome(reward=points, score=points, success=seat == winner)


class Habit(Opponent):
    """Goes to its favourite side eight times in ten."""

    def __init__(self, favourite: str) -> None:
        self.weights = [8 if side == favourite else 1 for side in SIDES]

    def act(self, episode: Episode, rng: random.Random) -> str:
        return rng.choices(SIDES, self.weights)[0]


class Statue(Opponent):
    """Never leaves the middle. The game doesn't list it: a config names it by its path."""

    deterministic = True

    def act(self, episode: Episode, rng: random.Random) -> str:
        return "middle"
