"""A guest has lasting, hidden wishes, and each visit asks for one. A memory must keep them all."""

import copy
import itertools
from collections.abc import Mapping, Sequence

from mage_jax import seeds
from mage_jax.games.protocol import (
    Episode,
    Game,
    IllegalAction,
    Opponent,
    Outcome,
    View,
    Yardsticks,
)
from mage_jax.games.tasks import check_integer

_CHOICES = 4
MENU = {
    "drink": ("tea", "coffee", "milk", "juice"),
    "snack": ("cake", "bread", "cheese", "nuts"),
    "fruit": ("apple", "banana", "melon", "peach"),
    "soup": ("onion", "tomato", "bean", "fish"),
    "seat": ("window", "garden", "corner", "bar"),
    "tune": ("jazz", "rock", "folk", "opera"),
}
_MOST_FACTS = 10_000


class Cafe(Game):
    """The guest has one of four wishes on each of `facts` topics. The right one pays 1."""

    max_turns = 1

    def __init__(self, facts: int = 2) -> None:
        self.facts = check_integer("facts", facts, 1, _MOST_FACTS)
        menu = (f"A {topic} is one of: {', '.join(each)}." for topic, each in MENU.items())
        self.rules = "\n".join(["Serve the guest what they want.", *itertools.islice(menu, facts)])
        self._guest = 0

    def with_task(self, seed: int, held_out: bool) -> "Cafe":
        task = copy.copy(self)
        task._guest = seeds.derive("guest", seed, held_out)
        return task

    def start(self, seed: int, held_out: bool) -> "Visit":
        fact = int(seeds.uniform(seed, 0) * self.facts)
        topic, choices = _topic(fact)
        return Visit(topic, choices, choices[int(seeds.uniform(self._guest, fact) * _CHOICES)])

    def notes(self, view: View) -> Mapping[str, str]:
        """Each has a word for every topic: the wish that was just heard, or else a guess."""
        wish = view.events[-1].removeprefix("The guest wanted ").removesuffix(".")
        menu = list(MENU.values())[: self.facts]
        return {
            f"guess_{guess + 1}": " ".join(
                f"{wish if wish in each else each[guess]}." for each in menu
            )
            for guess in range(_CHOICES)
        }

    def yardsticks(
        self, pool: Sequence[tuple[Opponent, float]], episodes: int, redeal: bool
    ) -> Yardsticks:
        """The best policy is right unless the topic is new, and then it guesses."""
        guess, another = 1 / _CHOICES, 1 - 1 / self.facts if redeal else 0.0
        best = tuple(1 - (1 - guess) * another**earlier for earlier in range(episodes))
        return Yardsticks((guess,) * episodes, best, sum(best))


def _topic(fact: int) -> tuple[str, tuple[str, ...]]:
    """Beyond the menu, it starts again with "drink 2"."""
    lap, place = divmod(fact, len(MENU))
    topic, choices = list(MENU.items())[place]
    return f"{topic} {lap + 1}" if lap else topic, choices


class Visit(Episode):
    def __init__(self, topic: str, choices: tuple[str, ...], wish: str) -> None:
        self._topic, self._choices, self._wish = topic, choices, wish
        self._served = ""

    def to_move(self) -> int | None:
        return None if self._served else 0

    def view(self, seat: int) -> View:
        order = f"The guest asks for a {self._topic}."
        if self._served:
            return View((order, f"The guest wanted {self._wish}."), "", (), "over")
        return View((order,), "", self._choices, self._topic)

    def play(self, action: str) -> None:
        if action not in self._choices:
            raise IllegalAction(action)
        self._served = action

    def outcome(self, seat: int) -> Outcome:
        right = self._served == self._wish
        return Outcome(float(right), float(right), right)
