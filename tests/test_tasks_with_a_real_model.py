"""SmolLM2 takes training steps on each single-agent task, through the command."""

import pytest

from tests.commands import call, read_lines, saved_arrays
from tests.games.alfworld_helpers import extract_real_games, needs_alfworld
from tests.games.real_data import needs_extra, real_data


def options_for(game, folder):
    if game == "alfworld":
        return {"data": extract_real_games(folder), "train_split": "valid_train", "max_turns": 2}
    if game == "webshop":
        return {"data": real_data("webshop"), "max_turns": 2}
    return {"max_turns": 2} | ({"max_solution": 6} if game == "sokoban" else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "game",
    [
        "sokoban",
        "minesweeper",
        pytest.param("alfworld", marks=needs_alfworld),
        pytest.param("webshop", marks=needs_extra("webshop", "Stemmer", "rapidfuzz")),
    ],
)
def test_smollm2_takes_training_steps(game, tmp_path):
    long = game in ("alfworld", "webshop")
    fields = {
        "steps": 2,
        "game.name": game,
        **{f"game.options.{k}": v for k, v in options_for(game, tmp_path / "data").items()},
        "population.opponents": "",
        "rollout.groups": 1,
        "rollout.group_size": 2,
        "rollout.redeal": False,
        "rollout.prompt_tokens": 1536 if long else 384,
        "rollout.response_tokens": 128,
        "learner.row_tokens": 0,
        "learner.minibatch_rows": 0,
        "learner.minibatch_turns": 0,
        "checkpoint.every": 1,
        "eval.opponents": "",
        "eval.tasks": 2,
        "eval.episodes": 1,
    }
    flags = (f"--config.{name}={value}" for name, value in fields.items())
    call("train", "--config=kuhn_smol", f"--workdir={tmp_path / 'run'}", *flags).succeeded()
    rows = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2]
    for row in rows:
        assert row["grad_norm"] > 0 and row["skipped_updates"] == 0 and row["logprob_gap"] < 1e-4
    before, after = (saved_arrays(tmp_path / "run", step) for step in (1, 2))
    assert all(before[name] != after[name] for name in before)
