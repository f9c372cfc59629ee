"""What the adapters share in turning options and a library's messages into views."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from mage_jax.errors import UserError
from mage_jax.games.protocol import plain

SAMPLED_OPENINGS = 12


def shared_passage(openings: Sequence[str]) -> str:
    """The longest run of whole lines that is in every one of `openings`.

    These libraries explain the rules at the start of each episode. Moving what never changes to
    `Game.rules` keeps it out of the memory of every earlier episode.
    """
    lines, padded = openings[0].split("\n"), [f"\n{opening}\n" for opening in openings]
    longest = ""
    for start in range(len(lines)):
        for passage in itertools.accumulate(lines[start:], "{}\n{}".format):
            if not all(f"\n{passage}\n" in opening for opening in padded):
                break
            longest = max(longest, passage, key=len)
    return longest.strip("\n") if longest.strip() else ""


def without_passage(opening: str, passage: str) -> str:
    """What is left of `opening` for the episode's first event."""
    return f"\n{opening}\n".replace(f"\n{passage}\n", "\n", 1).strip("\n") if passage else opening


def anchor_of(events: Sequence[str], situation: str) -> str:
    """Equal only if all that the seat has seen is, since its last message may say very little."""
    return hashlib.blake2b(ascii((events, situation)).encode(), digest_size=8).hexdigest()


def read_actions(actions: object) -> tuple[str, ...]:
    """The option `actions`, which a flag gives as one string with commas."""
    listed = actions.split(",") if isinstance(actions, str) else actions
    if not isinstance(listed, tuple | list):
        raise UserError(f"The option actions must be a list: {actions!r}.")
    texts = tuple(str(action).strip() for action in listed)
    if len(set(map(plain, texts)) - {""}) < len(texts):
        raise UserError(f"The option actions has a blank or a repeat: {actions!r}.")
    return texts


def read_arguments(arguments: object) -> dict[str, Any]:
    """The option `arguments`, which go to the library's own `make`."""
    if not isinstance(arguments, Mapping | None):
        raise UserError(f"The option arguments must be a dictionary: {arguments!r}.")
    return dict(arguments or {})


def read_count(option: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise UserError(f"The option {option} must be a whole number from 1: {value!r}.")
    return value
