"""Helpers for the tests of two-player games."""

import random

from mage_jax.games.registry import load_opponent


def played(game, seed, *actions):
    episode = game.start(seed, held_out=False)
    for action in actions:
        episode.play(action)
    return episode


def match(game, first, second, seed):
    """The finished episode between two named opponents."""
    players, rng = [load_opponent(game, name) for name in (first, second)], random.Random(seed)
    episode = played(game, seed)
    while (seat := episode.to_move()) is not None:
        episode.play(players[seat].act(episode, rng))
    return episode


def pool(game, entries):
    """(opponent, weight) for each "name=weight"."""
    pairs = [entry.split("=") for entry in entries]
    return [(load_opponent(game, name), float(weight)) for name, weight in pairs]


def uniform(views):
    return [[1 / len(view.actions)] * len(view.actions) for view in views]
