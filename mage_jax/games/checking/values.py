"""Checks of the single values that a game gives: its attributes, views and outcomes."""

import math
import numbers
import typing
from collections.abc import Sequence

from mage_jax.errors import UserError
from mage_jax.games.protocol import Game, Outcome, RewardStructure, View


class Fault(Exception):
    """A broken promise. `Harness.reporting` adds how to reproduce it."""


def is_outcome(value: object) -> bool:
    try:
        return isinstance(value, Outcome) and math.isfinite(value.reward + value.score)
    except TypeError:
        return False


def check_mover(mover: object, seats: int) -> None:
    if mover is not None and mover not in range(seats):
        raise Fault(f"to_move() returned {mover!r}, but seats is {seats}. Seats count from 0.")


def check_view(view: object) -> None:
    if not isinstance(view, View):
        raise Fault(f"view() must return a mage_jax.View, but returned {view!r}.")
    for name, texts in (("events", view.events), ("actions", view.actions)):
        if not isinstance(texts, tuple) or not all(isinstance(text, str) for text in texts):
            raise Fault(f"View.{name} must be a tuple or list of strings, but is {texts!r}.")
    if not isinstance(view.situation, str):
        raise Fault(f"View.situation must be a string, but is {view.situation!r}.")


def check_outcome(outcome: object) -> None:
    if not is_outcome(outcome):
        raise Fault(f"outcome() must return an Outcome of finite numbers, not {outcome!r}.")


def check_forfeit(game: Game, outcomes: Sequence[Outcome]) -> None:
    """Raises if running out of turns would have been better than one of these final `outcomes`."""
    for outcome in outcomes:
        worse = outcome.reward < game.forfeit.reward or outcome.score < game.forfeit.score
        if worse or game.forfeit.success:
            raise Fault(
                f"Stalling would pay: forfeit is {game.forfeit}, but a seat ended with {outcome}. "
                "Set forfeit to the game's worst Outcome."
            )


def check_attributes(game: Game) -> None:
    """Raises `UserError` for an attribute that is missing, or that no rollout could use."""
    rules, max_turns = getattr(game, "rules", None), getattr(game, "max_turns", None)
    structures = typing.get_args(RewardStructure)
    requirements = {
        "rules": (isinstance(rules, str), "the text that opens every prompt"),
        "max_turns": (_is_count(max_turns), "the turns that a seat gets, a whole number from 1"),
        "seats": (_is_count(game.seats), "how many play, a whole number from 1"),
        "reward_structure": (game.reward_structure in (None, *structures), f"one of {structures}"),
    }
    for name, (met, meaning) in requirements.items():
        require(game, name, met, meaning)


def check_optional_attributes(game: Game) -> None:
    """Raises `UserError` for a value that a rollout can use, but that is surely a slip."""
    require(game, "rules", bool(game.rules.strip()), "the text that opens every prompt")
    require(game, "forfeit", is_outcome(game.forfeit), "the game's worst Outcome")
    for name in ("deals", "held_out_tasks"):
        count = getattr(game, name)
        require(game, name, count is None or _is_count(count), "None or a whole number from 1")


def require(game: Game, name: str, met: bool, meaning: str) -> None:
    if not met:
        found = repr(getattr(game, name)) if hasattr(game, name) else "missing"
        raise UserError(f"{type(game).__name__}.{name} is {found}. Set it to {meaning}.")


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 1
