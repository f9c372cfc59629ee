"""Guesses at legal moves in a TextArena game, from the bracketed examples in its messages."""

import random
import re
from collections.abc import Iterator

from mage_jax.games.protocol import View

_BRACKETED = re.compile(r"\[[^\[\]\n]{1,60}\]")
_OFFER = re.compile(r"(?:available|valid|legal|possible) (?:move|action)s?\b", re.IGNORECASE)
_NUMBER = re.compile(r"\d+|<\w+>|\b(?:[XNrc]|row|col|column|number|amount)\b")  # Or its place.


def guesses(rules: str, view: View, rng: random.Random) -> Iterator[str]:
    """Endless guesses: the moves on offer if there is such a list, and then the examples of the
    rules and recent messages, often with other numbers."""
    latest = view.situation or "".join(view.events[-1:])
    if offer := _OFFER.search(latest):
        offered = _BRACKETED.findall(latest, offer.end())
        yield from rng.sample(offered, min(len(offered), 3))
    text = "\n".join([rules, *view.events[:1], *view.events[-3:], view.situation])
    examples = list(dict.fromkeys(_BRACKETED.findall(text))) or ["[1]"]

    def another(number: re.Match[str]) -> str:
        return str(rng.randint(0, max(4, 2 * int(number[0])) if number[0].isdecimal() else 5))

    while True:
        example = rng.choice(examples)
        yield _NUMBER.sub(another, example) if rng.random() < 0.75 else example
