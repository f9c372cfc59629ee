"""Known faults of RL training stacks. Each is put into a copy of the tree, to see a test fail."""

import contextlib
import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@dataclasses.dataclass(frozen=True)
class Fault:
    """Writing `wrong` in place of `right` in `file` must make `test` fail."""

    file: str
    right: str
    wrong: str
    test: str


FAULTS = {
    "the learner ignores the temperature": Fault(
        "mage_jax/learning/gradient.py",
        "scores / objective.temperature",
        "scores",
        "learning/test_learner.py::test_the_learner_scores_tokens_as_the_sampler_drew_them",
    ),
    "a token sees its neighbours in the row": Fault(
        "mage_jax/models/attention.py",
        "(nodes < ends[:, None, :])",
        "(0 < ends[:, None, :])",
        "learning/test_gradient.py::test_packed_equals_separate_sequences",
    ),
    "a response is decoded and encoded again": Fault(
        "mage_jax/rollout/players.py",
        "(yield request)",
        "Response(self.codec.encode(self.codec.decode((said := (yield request)).tokens))"
        " + said.tokens[-1:], said.logprobs)",
        "rollout/test_meta_episode.py"
        "::test_a_word_that_was_sampled_in_pieces_is_trained_in_those_pieces",
    ),
    "a stop token is taken for padding": Fault(
        "mage_jax/learning/packing.py",
        "= range(len(tokens))",
        "= [at for at, token in enumerate(tokens) if token]",
        "learning/test_packing.py::test_a_stop_token_that_is_also_the_padding_is_trained",
    ),
    "only the first stop token stops": Fault(
        "mage_jax/sampling/sampler.py",
        "in self._engine.stop_tokens",
        "in self._engine.stop_tokens[:1]",
        "sampling/test_sampler.py::test_each_stop_token_ends_a_response_and_is_kept",
    ),
    "later text changes the ids of the history": Fault(
        "mage_jax/rollout/prompts.py",
        "for block in wording.blocks():",
        'for block in ["\\n".join(wording.blocks())]:',
        "rollout/test_prompts.py"
        "::test_shared_text_is_shared_ids_even_where_a_token_could_span_two_lines",
    ),
    "a note becomes a control token": Fault(
        "mage_jax/rollout/chat.py",
        "self._plain.encode(",
        "self._full.encode(",
        "rollout/test_prompts.py::test_a_note_that_spells_the_delimiter_stays_text",
    ),
    "the opponent's turns are trained": Fault(
        "mage_jax/rollout/meta_episode.py",
        "tuple(agent.turns)",
        "tuple(turn for each in players.values() for turn in each.turns)",
        "rollout/test_meta_episode.py"
        "::test_a_model_opponent_has_its_own_view_and_memory_and_none_of_its_turns_are_returned",
    ),
    "ids that the tokenizer lacks are sampled": Fault(
        "mage_jax/models/logits.py",
        "jnp.where(writable, logits, FORBIDDEN)",
        "logits",
        "sampling/test_sampler.py::test_ids_beyond_the_tokenizer_are_never_written",
    ),
    "a long prompt loses its newest memory": Fault(
        "mage_jax/rollout/prompts.py",
        "wording.memory[1:]",
        "wording.memory[:-1]",
        "rollout/test_prompts.py::test_an_overlong_prompt_loses_its_oldest_memory_first",
    ),
    "rounding gives equal rewards an advantage": Fault(
        "mage_jax/learning/advantages.py",
        "values - values[first][sets]",
        "values",
        "learning/test_advantages.py::test_equal_rewards_give_exactly_zero",
    ),
    "groups share a baseline": Fault(
        "mage_jax/learning/advantages.py",
        "played[index].matchup.group,",
        "0,",
        "learning/test_advantages.py::test_each_group_has_its_own_baseline_in_any_order",
    ),
    "each micro-batch takes its own mean": Fault(
        "mage_jax/learning/gradient.py",
        "jax.tree.map(jnp.add, total, more)",
        "jax.tree.map(lambda x, y: x + y * sum(t.weight.sum() for t in batch.targets)"
        " / sum(t.weight.sum() for t in rows.targets) / batch.microbatches, total, more)",
        "learning/test_gradient.py::test_splitting_into_more_microbatches_keeps_the_gradient",
    ),
    "a huge ratio overflows": Fault(
        "mage_jax/learning/loss.py",
        "jnp.clip(log_ratio, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)",
        "log_ratio",
        "learning/test_loss.py::test_a_huge_log_ratio_has_a_finite_loss_and_no_slope",
    ),
    "an update that is not finite is applied": Fault(
        "mage_jax/learning/update.py",
        "optax.tree.where(finite, moved, state)",
        "moved",
        "learning/test_learner.py"
        "::test_a_step_that_is_not_finite_changes_nothing_and_stops_the_run_if_it_repeats",
    ),
    "trained weights are rounded to bfloat16": Fault(
        "mage_jax/learning/update.py",
        "    finite = ",
        "    rounded = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 7), moved.trained)\n"
        "    moved = TrainState(rounded, adam)\n"
        "    finite = ",
        "learning/test_learner.py::test_bfloat16_arithmetic_does_not_swallow_small_updates",
    ),
    "padding carries weight": Fault(
        "mage_jax/learning/packing.py",
        "np.ones(len(places)), np.float32",
        "np.ones(len(places)), np.float32, 1",
        "learning/test_packing.py::test_uneven_turns_are_padded_and_never_copied",
    ),
    "rounding always favours the same opponent": Fault(
        "mage_jax/population/pool.py",
        "seeds.uniform(seed, 0)",
        "0.5",
        "population/test_pool.py"
        "::test_each_draw_is_as_even_as_can_be_and_the_long_run_mix_equals_the_weights",
    ),
    "the members of a group share a seed": Fault(
        "mage_jax/population/matchmaking.py",
        '"member", index',
        '"member"',
        "population/test_matchmaking.py::test_no_seed_recurs_across_members_groups_steps_or_runs",
    ),
    "every length compiles a program": Fault(
        "mage_jax/sampling/geometry.py",
        "width = bucket(pages, least)",
        "width = pages",
        "sampling/test_sampler.py"
        "::test_growing_prompts_and_new_policies_compile_a_bounded_number_of_programs",
    ),
    "all logits exist at once": Fault(
        "mage_jax/learning/gradient.py",
        "jax.lax.dynamic_slice_in_dim(x, number * size, size, 1)",
        "x",
        "learning/test_gradient.py::test_no_array_holds_more_than_a_chunk_of_logits",
    ),
    "every step's turns stay in memory": Fault(
        "mage_jax/training.py",
        "    return played, batches",
        '    vars(run).setdefault("past", []).append((played, credits, batches))',
        "test_training.py::test_memory_and_open_files_stay_flat_over_500_steps",
    ),
    "a game that raises counts as played": Fault(
        "mage_jax/rollout/host.py",
        "except StopIteration as stop:\n                reply.finished[key] = stop.value",
        "except Exception as stop:\n"
        '                reply.finished[key] = getattr(stop, "value", None)',
        "rollout/test_driver.py::test_a_broken_game_is_an_error_and_never_a_score",
    ),
    "policies share cached prefixes": Fault(
        "mage_jax/sampling/pages.py",
        "parent: int | str = policy",
        'parent: int | str = ""',
        "sampling/test_sampler.py"
        "::test_each_policy_has_its_own_cache_and_none_outlives_its_weights",
    ),
    "the game host holds JAX": Fault(
        "mage_jax/rollout/host.py",
        "import gc\n",
        "import gc, jax\n",
        "rollout/test_driver.py::test_the_game_host_holds_no_jax_although_its_parent_does",
    ),
    "a resume forgets Adam's count": Fault(
        "mage_jax/runs/run.py",
        '**arrays["adam"]',
        '**arrays["adam"] | {"count": 0 * arrays["adam"]["count"]}',
        "test_training.py::test_a_higher_steps_extends_a_run_with_its_original_kl_reference",
    ),
    "a resume doubles rows of metrics": Fault(
        "mage_jax/runs/journal.py",
        "logs.rewind(workdir.metrics, step)",
        "pass",
        "test_training.py::test_a_checkpoint_whose_array_data_alone_is_cut_short_is_noticed",
    ),
    "the old checkpoint goes before the new one is whole": Fault(
        "mage_jax/runs/run.py",
        "        self.checkpoints.save(",
        "        list(map(self.checkpoints.delete, self.checkpoints.steps()))\n"
        "        self.checkpoints.save(",
        "test_training.py::test_a_full_disk_during_a_save_keeps_the_only_checkpoint",
    ),
    "hosts start without a shared folder": Fault(
        "mage_jax/runs/run.py",
        "if lock.holder(workdir.root) != token:",
        "if False:",
        "runs/test_hosts.py::test_hosts_that_do_not_share_the_work_directory_are_refused",
    ),
    "a signal ends the run without a checkpoint": Fault(
        "mage_jax/runs/run.py",
        "            run.save()\n",
        "",
        "test_training.py"
        "::test_a_signal_stops_the_run_with_a_checkpoint_and_the_resume_makes_up_what_it_owed",
    ),
    "a checkpoint opens only on the mesh that saved it": Fault(
        "mage_jax/runs/checkpoints.py",
        "StandardRestore(tree)",
        "StandardRestore()",
        "runs/test_checkpoints.py::test_what_eight_devices_saved_loads_on_any_other_mesh",
    ),
    "RoPE's theta is guessed": Fault(
        "mage_jax/models/architecture.py",
        'rope["rope_theta"]',
        'config.get("rope_theta", 1e4)',
        "models/test_checkpoints.py::test_rope_settings_are_read_in_either_spelling",
    ),
    "an export leaves the adapter out": Fault(
        "mage_jax/models/weights.py",
        '{**layers[name], "weight": weight}',
        "layers[name]",
        "runs/test_export.py::test_a_merged_adapter_gives_the_trained_logits",
    ),
    "an untied head is ignored": Fault(
        "mage_jax/models/decoder.py",
        '"embed_tokens" if self.architecture.tied_embeddings else "lm_head"',
        '"embed_tokens"',
        "models/test_checkpoints.py::test_logits_match_transformers",
    ),
    "the launcher passes overrides unquoted": Fault(
        "launch/lib/job.sh",
        "printf ' %q'",
        "printf ' %s'",
        "launch/test_tpu.py"
        "::test_a_job_runs_once_with_its_overrides_intact_and_stops_with_a_checkpoint",
    ),
    "a tag in the reasoning is read": Fault(
        "mage_jax/rollout/parsing.py",
        "for text in outside for match",
        "for text in [response] for match",
        "rollout/test_parsing.py::test_a_tag_inside_the_reasoning_is_never_read",
    ),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


@each_fault
def test_a_fault_still_has_its_place_and_its_test(fault):
    source, (file, name) = (ROOT / fault.file).read_text(), fault.test.split("::")
    assert source.count(fault.right) == 1
    assert f"def {name}(" in (ROOT / "tests" / file).read_text()


@each_fault
@pytest.mark.slow
def test_a_fault_that_is_put_back_fails_its_test(fault, tmp_path):
    for folder in ("mage_jax", "configs", "launch", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, tmp_path)
    path = tmp_path / fault.file
    path.write_text(path.read_text().replace(fault.right, fault.wrong))

    command = [sys.executable, "-m", "pytest", "-x", "-m", "", "--tb=short", f"tests/{fault.test}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, start_new_session=True
    ) as run:
        try:
            output = run.communicate()[0].decode()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    print(output)
    assert run.returncode == 1 and "1 failed" in output
    assert not re.search("NameError|SyntaxError|ImportError", output), "The fault is miswritten."
