"""A cooperative signalling game, with partners that each follow a convention of their own."""

import dataclasses
import itertools
import random

from mage_jax.errors import unknown
from mage_jax.games.enumeration import exact_yardsticks
from mage_jax.games.protocol import Episode, Game, IllegalAction, Opponent, Outcome, View

DOORS, WORDS = ("left", "middle", "right"), ("red", "green", "blue")
SPEAKER = 0
_CONVENTIONS = {"-".join(words): words for words in itertools.permutations(WORDS)}
PARTNERS = tuple(_CONVENTIONS)


class Signals(Game):
    """Both seats score 1 if the prize is found, and reward is five times that."""

    rules = (
        "A prize is behind the left, middle or right door. The speaker sees it, and says red, "
        "green or blue. The listener then picks a door, and you both win if the prize is there."
    )
    seats = 2
    max_turns = 3
    deals = len(DOORS)
    reward_structure = "cooperative"
    yardsticks = exact_yardsticks

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Round(DOORS[seed % len(DOORS)])

    def opponent(self, name: str) -> Opponent:
        """A convention, named by its words for the doors from the left: `green-red-blue`."""
        if name not in _CONVENTIONS:
            raise unknown("partner", name, [*_CONVENTIONS, "random"])
        return _Convention(_CONVENTIONS[name])


@dataclasses.dataclass
class _Round(Episode):
    prize: str
    moves: tuple[str, ...] = ()

    def to_move(self) -> int | None:
        return len(self.moves) if len(self.moves) < 2 else None

    def play(self, action: str) -> None:
        if action not in (WORDS, DOORS)[len(self.moves)]:
            raise IllegalAction(action)
        self.moves += (action,)

    def view(self, seat: int) -> View:
        over = self.to_move() is None
        if seat == SPEAKER:
            events = [f"The prize is behind the {self.prize} door."]
            if over:
                events.append(f"They take {self.moves[0]} to mean {self.moves[1]}.")
        else:
            events = [f"They say {word}." for word in self.moves[:1]]
            if over:
                events.append(f"By {self.moves[0]} they mean {self.prize}.")
        if over:
            events.append("You both win." if self.outcome(seat).success else "You both lose.")
        actions = (WORDS, DOORS)[seat] if self.to_move() == seat else ()
        return View(tuple(events), "", actions, " ".join(events))

    def outcome(self, seat: int) -> Outcome:
        found = self.moves[1:] == (self.prize,)
        return Outcome(5.0 * found, float(found), found)


@dataclasses.dataclass
class _Convention(Opponent):
    words: tuple[str, ...]
    deterministic = True

    def act(self, episode: Episode, rng: random.Random) -> str:
        assert isinstance(episode, _Round)
        if episode.to_move() == SPEAKER:
            return self.words[DOORS.index(episode.prize)]
        return DOORS[self.words.index(episode.moves[0])]
