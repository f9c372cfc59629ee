"""The published recipes: Qwen3-4B with thinking, fully fine-tuned (MAGE, arXiv 2603.03680).

    launch/tpu.sh run NAME -- --config=paper:kuhn --workdir=gs://BUCKET/kuhn

GAME is kuhn, tictactoe, sokoban, minesweeper, alfworld or webshop, and `paper:GAME,lamer`
trains on LaMer's objective. The values are those of the authors' released scripts. These presets
have been compiled for TPUs, but not run on one; docs/hardware.md gives the slices that they fit.
"""

import dataclasses

from ml_collections import ConfigDict

from mage_jax import default_config
from mage_jax.errors import unknown
from mage_jax.games import kuhn, tictactoe


@dataclasses.dataclass(frozen=True)
class Recipe:
    groups: int
    steps: int
    prompt_tokens: int
    response_tokens: int
    episode_discount: float
    kl_weight: float
    invalid_penalty: float
    length_penalty: float
    opponents: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()


RECIPES = {
    "kuhn": Recipe(16, 150, 4096, 8192, 0.6, 0.1, 2.0, 2.0, kuhn.PAPER_POOL, ("equilibrium",)),
    "tictactoe": Recipe(
        16, 150, 4096, 3072, 0.6, 0.1, 0.5, 2.0, tictactoe.PAPER_POOL, ("mcts:1000", "perfect")
    ),
    "sokoban": Recipe(16, 300, 4096, 4096, 0.9, 0.0, 0.5, 1.0),
    "minesweeper": Recipe(16, 300, 2048, 1024, 0.6, 0.0, 0.5, 0.0),
    "alfworld": Recipe(8, 150, 4096, 1024, 0.6, 0.0, 0.5, 0.0),
    "webshop": Recipe(8, 150, 8192, 1024, 0.6, 0.0, 0.5, 0.0),
}


def get_config(argument: str) -> ConfigDict:
    game, _, method = argument.partition(",")
    if game not in RECIPES:
        raise unknown("paper game", game, RECIPES)
    if method not in ("", "lamer"):
        raise unknown("method", method, ["lamer"])
    recipe = RECIPES[game]

    config = default_config()
    config.steps = recipe.steps
    config.model.source = "Qwen/Qwen3-4B"
    config.model.thinking = game != "minesweeper"  # That recipe is LaMer's own.
    config.game.name = game
    config.game.processes = 8 if game == "alfworld" else 1
    config.population.opponents = recipe.opponents

    config.rollout.groups = recipe.groups
    config.rollout.group_size = 8
    config.rollout.memory = "reflection"
    config.rollout.redeal = False
    config.rollout.stop_on_success = True
    config.rollout.constrained = False
    config.rollout.prompt_tokens = recipe.prompt_tokens
    config.rollout.response_tokens = recipe.response_tokens
    config.rollout.invalid_penalty = recipe.invalid_penalty
    config.rollout.length_penalty = recipe.length_penalty

    config.credit.objective = "cumulative" if method or game == "minesweeper" else "differential"
    config.credit.episode_discount = recipe.episode_discount
    config.loss.kl_weight = recipe.kl_weight

    config.learner.remat = True
    config.learner.logit_chunk = 1024
    config.sampler.rows = 32
    # Prompts are mostly far below their limit, so all the rows fit in less than their full length.
    config.sampler.cache_tokens = 24 * (recipe.prompt_tokens + recipe.response_tokens)
    config.sampler.prefill_tokens = 2048
    config.sampler.round_tokens = 64

    config.eval.every = 10
    if recipe.opponents:  # Tasks count for each opponent and seat; the paper has 128 in all.
        config.eval.tasks = 16
    config.eval.opponents = recipe.held_out
    config.eval.temperature = 0.7
    config.eval.top_p = 0.8
    config.eval.top_k = 20
    config.checkpoint.every = 2
    return config
