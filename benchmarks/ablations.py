"""The paper's comparisons on Kuhn poker, at CPU scale. The same command resumes.

python -m benchmarks.ablations --workdir=runs/ablations
"""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import mage_jax
from benchmarks import repeats
from mage_jax.games import kuhn


@dataclasses.dataclass(frozen=True)
class Arm:
    """`preset` with these `fields`, to be compared with the arm `against`."""

    label: str
    fields: Mapping[str, Any]
    against: str = "mage"
    preset: str = "kuhn_history"


_LAMER = {"credit.objective": "cumulative"}
_SINGLE = _LAMER | {"credit.episode_discount": 0.0}
_GIGPO = {"rollout.episodes": 1, "rollout.group_size": 24, "rollout.memory": "none"}
_GRPO = _GIGPO | {"credit.step_weight": 0.0, "credit.one_score_per_episode": True}
_NOTES = {"rollout.episodes": 3, "rollout.groups": 32}
_REPLAYED = {"rollout.redeal": False}
ARMS = {
    "mage": Arm("MAGE", {}),
    "lamer": Arm("LaMer's objective", _LAMER),
    "single": Arm("Single-episode objective", _SINGLE),
    "gigpo": Arm("GiGPO", _GIGPO),
    "grpo": Arm("GRPO", _GRPO),
    "mixed": Arm("Mixed-opponent groups", {"population.mixed_groups": True}),
    "fixed": Arm("One fixed opponent", {"population.opponents": ("intermediate",)}),
    "per_episode": Arm("Per-episode baselines", {"credit.per_episode_baselines": True}),
    "both": Arm("Memory: both", {"rollout.memory": "both"}),
    "reflection": Arm("Memory: reflection", {"rollout.memory": "reflection"}),
    "notes": Arm("Memory: reflection, as in kuhn_notes", _NOTES, preset="kuhn_notes"),
    "none": Arm("Memory: none", {"rollout.memory": "none"}),
    "mage_replayed": Arm("Replayed: MAGE", _REPLAYED, "mage_replayed"),
    "lamer_replayed": Arm("Replayed: LaMer's objective", _REPLAYED | _LAMER, "mage_replayed"),
    "single_replayed": Arm("Replayed: single-episode", _REPLAYED | _SINGLE, "mage_replayed"),
}
_EPISODES = 3
Scores = Mapping[str, np.ndarray]  # By arm, [seeds, episodes].


def arm_config(name: str, seed: int, steps: int) -> ConfigDict:
    config = mage_jax.get_config(ARMS[name].preset)
    config.optimizer.decay_steps = config.optimizer.decay_steps * steps // config.steps or 1
    config.update(seed=seed, steps=steps)
    config.eval.update(opponents=(), episodes=_EPISODES, memory_control=False)
    config.update_from_flattened_dict(ARMS[name].fields)
    return config


def score_arm(name: str, seed: int, steps: int, run: Path) -> repeats.Scores:
    """The exact score in each episode against the paper's pool, after training."""
    config = arm_config(name, seed, steps)
    evaluation = mage_jax.train(config, run)
    if config.population.opponents != kuhn.PAPER_POOL:
        config.population.opponents = kuhn.PAPER_POOL
        evaluation = mage_jax.evaluate(run, config=config)
    return [row.score for row in evaluation.rows if row.opponent == "all"]


def table(scores: Scores) -> str:
    """Differences are paired by seed, which gives most arms the same weights and deals."""
    lines = ["| | Episode 1 | Episode 2 | Episode 3 | Episode 3 less MAGE's |", "|---" * 5 + "|"]
    for name, values in scores.items():
        arm = ARMS[name]
        cells = ["{:.3f} ± {:.3f}".format(*repeats.interval(column)) for column in values.T]
        difference = values[:, -1] - scores[arm.against][:, -1]
        cells.append(
            "" if arm.against == name else "{:+.3f} ± {:.3f}".format(*repeats.interval(difference))
        )
        lines.append(f"| {' | '.join([arm.label, *cells])} |")
    return "\n".join(lines)


def figure(scores: Scores) -> Figure:
    result = Figure(figsize=(8, 0.34 * len(scores) + 1.3), layout="constrained")
    axes = result.subplots()
    for row, (name, values) in enumerate(scores.items()):
        colour = "#2563eb" if ARMS[name].against == "mage" else "#ea580c"
        mean, margin = repeats.interval(values[:, -1])
        axes.plot(values[:, -1], [row] * len(values), "|", color=colour, alpha=0.4, markersize=12)
        axes.errorbar(mean, row, xerr=margin, fmt="o", color=colour)
    axes.axvline(1 / 8, color="grey", linewidth=1, label="best without memory")
    axes.axvline(257 / 1080, color="#2563eb", linestyle=":", label="best, fresh deals")
    axes.axvline(23 / 60, color="#ea580c", linestyle=":", label="best, replayed deals")
    axes.set_yticks(range(len(scores)), [ARMS[name].label for name in scores])
    axes.invert_yaxis()
    axes.set_xlabel("Chips a hand in episode 3: each seed, the mean and its 95% interval")
    axes.spines[["top", "right"]].set_visible(False)
    result.legend(loc="outside upper center", ncols=3, frameon=False)
    return result


def main(arguments: Sequence[str]) -> None:
    flags = repeats.parse(arguments, __doc__, seeds=5, steps=450)
    scores = repeats.run_all(score_arm, ARMS, flags)
    (flags.workdir / "ablations.md").write_text(table(scores) + "\n")
    figure(scores).savefig(flags.workdir / "ablations.png", dpi=130)
    print(table(scores))


if __name__ == "__main__":
    main(sys.argv[1:])
