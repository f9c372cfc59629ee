"""Meta-RL for language agents that adapt.

Each name is imported on first use, which keeps JAX out of the game workers and `--help` quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mage_jax.errors import RunError, UserError
from mage_jax.games.protocol import (
    AdaptiveOpponent,
    Episode,
    Game,
    IllegalAction,
    Opponent,
    Outcome,
    SimultaneousEpisode,
    View,
)

if TYPE_CHECKING:
    from mage_jax.agent import load_agent
    from mage_jax.config.checking import default_config
    from mage_jax.config.presets import get_config
    from mage_jax.credit.users_function import AdvantageFunction, Turns
    from mage_jax.evaluating import evaluate
    from mage_jax.games.checking.checks import check_game
    from mage_jax.learning.loss import SampledTokens
    from mage_jax.learning.objectives import TokenLoss
    from mage_jax.rollout.prompts import Prompt
    from mage_jax.training import Callback, train

__all__ = [
    "AdaptiveOpponent",
    "AdvantageFunction",
    "Callback",
    "Episode",
    "Game",
    "IllegalAction",
    "Opponent",
    "Outcome",
    "Prompt",
    "RunError",
    "SampledTokens",
    "SimultaneousEpisode",
    "TokenLoss",
    "Turns",
    "UserError",
    "View",
    "check_game",
    "default_config",
    "evaluate",
    "get_config",
    "load_agent",
    "train",
]

_MODULES = {
    "AdvantageFunction": "credit.users_function",
    "Callback": "training",
    "Prompt": "rollout.prompts",
    "SampledTokens": "learning.loss",
    "TokenLoss": "learning.objectives",
    "Turns": "credit.users_function",
    "check_game": "games.checking.checks",
    "default_config": "config.checking",
    "evaluate": "evaluating",
    "get_config": "config.presets",
    "load_agent": "agent",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mage_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mage_jax.{_MODULES[name]}"), name)
