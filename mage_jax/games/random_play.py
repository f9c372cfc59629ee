"""Plays an episode at random, through only the calls that a rollout makes."""

import dataclasses
import random
from collections.abc import Iterator

from mage_jax.games.protocol import Episode, Game, IllegalAction, View


@dataclasses.dataclass(frozen=True)
class Move:
    """One turn of random play. `legal` is False if the game refused a guess at an open action."""

    seat: int
    view: View
    action: str
    legal: bool


def try_action(episode: Episode, view: View, action: str) -> bool:
    """Plays `action`, and says whether the game took it. Only an open action may be refused."""
    try:
        episode.play(action)
    except IllegalAction:
        if view.actions:
            raise
        return False
    return True


def random_moves(game: Game, episode: Episode, rng: random.Random) -> Iterator[Move]:
    """Plays until the episode is over or the seat to move has no turns left."""
    turns_left = [game.max_turns] * game.seats
    while (seat := episode.to_move()) is not None and turns_left[seat]:
        turns_left[seat] -= 1
        view = episode.view(seat)
        action = rng.choice(view.actions) if view.actions else episode.random_action(rng)
        yield Move(seat, view, action, try_action(episode, view, action))
