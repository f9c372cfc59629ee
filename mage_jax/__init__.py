"""Meta-RL for language agents that adapt.

Importing this package does not import JAX, which keeps it out of the game hosts.
"""

from mage_jax.errors import RunError, UserError
from mage_jax.games.protocol import Episode, Game, IllegalAction, Opponent, Outcome, View

__all__ = [
    "Episode",
    "Game",
    "IllegalAction",
    "Opponent",
    "Outcome",
    "RunError",
    "UserError",
    "View",
]
