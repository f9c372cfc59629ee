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
    from mage_jax.config.inputs import get_config
    from mage_jax.config.validation import default_config
    from mage_jax.credit import AdvantageFunction, Turns
    from mage_jax.evaluation import evaluate
    from mage_jax.games.chat.task import Chat, ChatTask
    from mage_jax.games.checks import check_game
    from mage_jax.learning.loss import SampledTokens, TokenLoss
    from mage_jax.rollout.memory import Memory
    from mage_jax.rollout.prompts import Prompt
    from mage_jax.training import Callback, train

__all__ = [
    "AdaptiveOpponent",
    "AdvantageFunction",
    "Callback",
    "Chat",
    "ChatTask",
    "Episode",
    "Game",
    "IllegalAction",
    "Memory",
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
    "AdvantageFunction": "credit",
    "Callback": "training",
    "Chat": "games.chat.task",
    "ChatTask": "games.chat.task",
    "Memory": "rollout.memory",
    "Prompt": "rollout.prompts",
    "SampledTokens": "learning.loss",
    "TokenLoss": "learning.loss",
    "Turns": "credit",
    "check_game": "games.checks",
    "default_config": "config.validation",
    "evaluate": "evaluation",
    "get_config": "config.inputs",
    "load_agent": "agent",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mage_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mage_jax.{_MODULES[name]}"), name)
