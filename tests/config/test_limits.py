"""Ordinary values work, and absurd ones get a quick refusal that states the limit."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

from mage_jax import UserError, default_config
from mage_jax.config.inputs import override
from mage_jax.config.validation import fields, freeze
from tests.commands import SMALL, call, train

# Whole numbers that are only compared with others, or are checked against the devices.
UNLIMITED = {
    *("profile_step", "population.snapshot_every", "rollout.note_characters", "eval.every"),
    *("eval.top_k", "checkpoint.every", "checkpoint.keep", "transcripts.every"),
    *("transcripts.groups", "api.max_tokens", "api.token_budget", "learner.logit_chunk"),
    *("learner.minibatch_turns", "learner.minibatch_rows", "rollout.blocks_after"),
}
DEVICE_COUNTS = {"sampler.replicas", "mesh.data", "mesh.fsdp", "mesh.tensor"}


def test_numpy_numbers_and_paths_mean_what_pythons_own_do():
    ours, theirs = default_config(), default_config()
    for config, rate, steps, clip, redeal, source, size in (
        (ours, 1e-3, 1000, 0.25, False, "my/model", (6, 6)),
        (
            *(theirs, np.logspace(-4, -3, 2)[1], 1e3, np.float32(0.25), np.False_),
            *(Path("my/model"), np.array([6, 6])),
        ),
    ):
        config.optimizer.learning_rate, config.steps, config.loss.clip = rate, steps, clip
        config.rollout.update(redeal=redeal, groups=size[0])
        config.model.source = source
        config.game.options = {"size": size, "levels": source}
        config.game.options.boxes = size[1]
    stored = [json.dumps(dataclasses.asdict(freeze(each))) for each in (ours, theirs)]
    assert stored[0] == stored[1]


def test_a_config_of_the_base_class_takes_them_too():
    config = default_config()
    config.rollout = ConfigDict({"groups": np.int64(3), "note_words": np.array(["red", "blue"])})
    rollout = freeze(config).rollout
    assert repr((rollout.groups, rollout.note_words)) == "(3, ('red', 'blue'))"


@pytest.mark.parametrize("value", [np.float32("nan"), np.array([0.1, 0.2]), np.True_])
def test_what_is_no_number_is_refused_from_numpy_too(value):
    with pytest.raises(UserError, match=r"loss\.clip must be a number"):
        freeze({"loss": {"clip": value}})


def test_every_whole_number_that_sizes_something_has_a_limit():
    free = {name for name, field in fields() if field.type is int and "most" not in field.metadata}
    assert free == UNLIMITED | DEVICE_COUNTS


@pytest.mark.slow
def test_those_without_a_limit_take_any_size(tmp_path):
    huge = (f"{name}={10**12}" for name in UNLIMITED - {"learner.logit_chunk"})
    train(tmp_path, "steps=1", *huge).succeeded()


def test_ten_thousand_episodes_are_allowed():
    texts = {"rollout.episodes": "10000", "eval.episodes": "10000"}
    settings = freeze(override(default_config(), texts))
    assert settings.rollout.episodes == settings.eval.episodes == 10_000


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (
            ["rollout.groups=65536", "rollout.group_size=4096"],
            "episodes must be at most 10,000,000",
        ),
        (["eval.tasks=1e6", "eval.episodes=1e4"], "eval.episodes must be at most 10,000,000"),
        (["learner.row_tokens=100000000"], "row_tokens must be at most 2097152"),
        (["sampler.round_tokens=1000000000"], "round_tokens must be at most 65536"),
        (["game.timeout=1e10"], "timeout must be at most 2147483"),
        (["optimizer.learning_rate=1e300"], "learning_rate must be at most 100"),
        (["learner.row_tokens=2000000"], "learner.row_tokens or"),
        (["sampler.cache_tokens=1e9", "model.tiny.layers=128"], "KV cache (32768.00 GB)"),
    ],
)
def test_an_absurd_value_is_refused_with_the_limit_before_anything_is_written(
    flags, limit, tmp_path
):
    assert limit in train(tmp_path / "run", *flags).refusal()
    assert not (tmp_path / "run").exists()


def test_the_longest_timeout_works():
    call("eval", SMALL, "--config.game.timeout=2147483").succeeded()
