"""Compares objectives and baselines on bandits and rock-paper-scissors. The same command resumes.

python -m benchmarks.exploring --workdir=runs/exploring
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

import mage_jax
from benchmarks import repeats
from mage_jax.scores.results import WHOLE_POOL

GAMES = {"bandit": "Bandit", "roshambo": "Rock-paper-scissors"}
ARMS = {
    "mage": "MAGE",
    "lamer": "LaMer's objective",
    "single": "Single-episode objective",
    "pooled": "MAGE, not normalised by opponent",
}
_BANDIT_STEP_WEIGHT = mage_jax.get_config("bandit_tiny").credit.step_weight


def pooled_advantages(turns: mage_jax.Turns) -> np.ndarray:
    """MAGE's advantages on a bandit, but against the mean of all the step's tasks at each pull."""
    shape = (turns.meta_episode.max() + 1, -1)
    signals = np.diff(turns.episode_reward.reshape(shape), prepend=0)
    values = signals + _BANDIT_STEP_WEIGHT * turns.returns.reshape(shape)
    return (values - values.mean(axis=0)).ravel()


def arm_config(name: str, seed: int, steps: int) -> ConfigDict:
    """`name` is a game and an arm, as in `bandit_mage`."""
    game, arm = name.split("_")
    config = mage_jax.get_config(f"{game}_tiny")
    config.update(seed=seed, steps=steps)
    config.optimizer.decay_steps = steps
    config.rollout.groups //= 2
    config.eval.update(episodes=100, tasks=256)
    if game == "roshambo":
        config.rollout.episodes //= 2
        config.learner.minibatch_turns //= 2
        config.eval.tasks = 2
    config.credit.objective = "differential" if arm in ("mage", "pooled") else "cumulative"
    if arm == "single":
        config.credit.episode_discount = 0.0
    if arm == "pooled" and game == "bandit":  # There, the task stands for the opponent.
        config.credit.function = "benchmarks.exploring:pooled_advantages"
    elif arm == "pooled":
        config.population.mixed_groups = True
    return config


def score_arm(name: str, seed: int, steps: int, run: Path) -> repeats.Scores:
    """The total over 100 episodes, after training."""
    totals = mage_jax.train(arm_config(name, seed, steps), run).totals
    return [total.score for total in totals if total.opponent == WHOLE_POOL]


def table(scores: Mapping[str, np.ndarray]) -> str:
    """Differences are paired by seed, which gives the arms the same first weights and tasks."""
    titles = [title for game in GAMES.values() for title in (game, "Less MAGE's")]
    lines = [f"| | {' | '.join(titles)} |", "|---" * (1 + len(titles)) + "|"]
    for arm, label in ARMS.items():
        cells = [label]
        for game in GAMES:
            totals = scores[f"{game}_{arm}"][:, 0]
            difference = repeats.interval(totals - scores[f"{game}_mage"][:, 0])
            cells.append("{:.1f} ± {:.1f}".format(*repeats.interval(totals)))
            cells.append("" if arm == "mage" else "{:+.1f} ± {:.1f}".format(*difference))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> None:
    flags = repeats.parse(arguments, __doc__, seeds=3, steps=80)
    names = [f"{game}_{arm}" for game in GAMES for arm in ARMS]
    print(table(repeats.run_all(score_arm, names, flags)))


if __name__ == "__main__":
    main(sys.argv[1:])
