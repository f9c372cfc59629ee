"""Both sides of the benchmark do the same work, on a random model small enough for a test."""

import dataclasses
import io
import pickle
import subprocess
import sys
from unittest import mock

import pytest

from benchmarks import compare, random_model, roshambo, workloads
from benchmarks.work import Result, Sample, Side

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"width": 36, "mlp_width": 32, "layers": 2, "head_size": 4}
    random_model.write(folder, dataclasses.replace(random_model.SMOL, **sizes))
    modules = {compare.OURS: "ours", compare.TRANSFORMERS: "pytorch"}
    sides = {name: Side(sys.executable, module) for name, module in modules.items()}
    yield compare.Bench(sides, folder, "cpu")
    for side in sides.values():
        side.close()


def test_every_side_samples_the_tokens_asked_for(bench):
    results = bench.alternate(Sample([(5, 6, 7), (8, 9, 10)], copies=2, new_tokens=3), repeats=2)
    assert {side: [each.figures["sampled"] for each in runs] for side, runs in results.items()} == {
        side: [12, 12] for side in (compare.OURS, compare.TRANSFORMERS, compare.BY_HAND)
    }
    assert results[compare.OURS][0].compile_seconds > 0 == results[compare.OURS][1].compile_seconds


def test_a_step_of_several_minibatches_has_pytorchs_loss_with_equal_turns_merged_or_not(bench):
    step = workloads.kuhn_step()
    step.settings["rollout"].update(groups=4, group_size=4)
    step.settings["learner"].update(row_tokens=192)
    ours = bench.run(compare.OURS, "step", step)
    assert len(ours.replay.minibatches) > 1
    for merged in (False, True):
        replay = dataclasses.replace(ours.replay, extrapolate=merged)
        compare.check_agreement("", ours, bench.run(compare.TRANSFORMERS, "replay", replay), 1e-4)


def test_every_side_starts_with_the_same_allocator_setting(monkeypatch, tmp_path):
    def start(command, env, **_):
        started[command[-1]] = env["MALLOC_MMAP_MAX_"]
        answers = b"".join([pickle.dumps(Result(1, 0, {"gflops": 1, "sampled": 1}))] * 2)
        return mock.Mock(stdin=io.BytesIO(), stdout=io.BytesIO(answers))

    started = {}
    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(compare.hub, "fetch", lambda *_: tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--works=B", "--repeats=1", "--pytorch=a", "--tunix=b"])
    compare.main()
    assert started == {f"benchmarks.{name}": "0" for name in ("ours", "pytorch", "tunix_sampler")}


def test_a_ratio_is_against_the_fastest_peer_and_needs_equal_work():
    times = {compare.OURS: [1, 2, 9], compare.TRANSFORMERS: [8], compare.TUNIX: [6]}
    results = {side: [Result(each) for each in runs] for side, runs in times.items()}
    summary = compare.summarise(results | {compare.BY_HAND: [Result(1)]})
    heading = compare.describe("A", summary).splitlines()[0]
    assert heading == "A: 3.00×, or 0.50× if the peer prefills each prompt once"
    with pytest.raises(SystemExit, match=r"loss is 1\.0 for mage_jax, but 1\.01 for peer"):
        compare.check_agreement("peer", *(Result(1, 0, {"loss": x}) for x in (1.0, 1.01)), 1e-3)


def test_the_aggregate_is_the_mean_total_less_what_the_best_bot_wins():
    totals = [
        {"opponent": "weak", "score": 300.0, "stderr": 6.0},
        {"opponent": "strong", "score": -20.0, "stderr": 8.0},
    ]
    assert roshambo.summary(totals) == (
        "2 bots: return 140.0 ± 5.0, exploitability 20.0 ± 8.0 (strong), aggregate 120.0 ± 12.4"
    )
