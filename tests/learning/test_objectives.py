"""Each loss against its paper's equation in NumPy, however the turns are packed and sharded."""

import dataclasses

import jax
import numpy as np
import pytest

from mage_jax.config.settings import LossSettings
from mage_jax.learning import gradient, update
from mage_jax.learning.batches import RowShape
from mage_jax.learning.gradient import Constants, LearnerSpec
from mage_jax.learning.loss import load_objective
from tests import toy
from tests.learning import separate

START = toy.variables(toy.decoder())
SCORED = list(separate.scored_turns(START, noise=0.4))
LOW, HIGH, CAP, LIMIT = 0.1, 0.28, 1.1, 16
DRIFT = 0.15  # How far the sampler's log-probabilities lie from the old ones, either way.


def ppo(new, old, advantage, frozen):
    ratio = np.exp(new - old)
    gain = np.minimum(ratio * advantage, np.clip(ratio, 1 - LOW, 1 + HIGH) * advantage)
    return -(np.maximum(gain, 3 * advantage) if advantage < 0 else gain)


def gspo(new, old, advantage, frozen):
    ratio = np.prod(np.exp(new - old)) ** (1 / len(new))
    gain = min(ratio * advantage, np.clip(ratio, 1 - LOW, 1 + HIGH) * advantage)
    return np.full(len(new), -gain)


def cispo(new, old, advantage, frozen):
    return -np.clip(np.exp(frozen - old), 1 - LOW, 1 + HIGH) * advantage * new


MEANS = {
    "token": lambda turns: np.concatenate(turns).mean(),
    "turn": lambda turns: np.mean([each.mean() for each in turns]),
    "constant": lambda turns: np.mean([each.sum() / LIMIT for each in turns]),
}


def by_the_paper(arrays, equation, average, cap):
    """The loss under `arrays` in float64. What has no gradient is computed under `START`."""
    losses = []
    for turn, advantage in SCORED:
        request, tokens = turn.request, turn.response.tokens
        drawn = toy.permitted(request, tokens).sum(-1) > 1
        new, frozen = (
            toy.naive_logprobs(each, request, tokens, separate.TEMPERATURE)[drawn]
            for each in (arrays, moved(0))
        )
        old = toy.logprobs_of(turn.response)[drawn]
        weight = np.minimum(np.exp(DRIFT * (-1) ** (old < -3)), cap) if cap else 1
        losses.append(weight * equation(new, old, advantage, frozen))
    return MEANS[average](losses)


DIRECTION = toy.variables(toy.decoder(), seed=5)


def moved(distance):
    return jax.tree.map(
        lambda at, way: np.float64(at) + distance * np.float64(way), START, DIRECTION
    )


def ours(settings, axes=(1, 1, 1), rows=separate.ROWS):
    decoder = toy.decoder(mesh=toy.mesh(*axes))
    objective = load_objective(settings)
    spec = LearnerSpec(
        decoder, settings, separate.TEMPERATURE, "auto", rows.chunk, objective, LIMIT
    )
    batch = separate.packed(SCORED, rows)
    drifted = (
        dataclasses.replace(
            t, sampler_logprob=t.old_logprob - np.float32(DRIFT * (-1) ** (t.old_logprob < -3))
        )
        for t in batch.targets
    )
    batch = update.place_batch(dataclasses.replace(batch, targets=tuple(drifted)), decoder.mesh)
    trained = toy.on_devices(decoder, START)["params"]
    compute = jax.jit(gradient.gradient, static_argnums=0)
    return compute(spec, trained, Constants(None, toy.WRITABLE), batch, 0.0)


slow = pytest.mark.slow
ONE_LONG_ROW = {"rows": RowShape(1, 96, 96)}
ON_A_MESH = {"axes": (1, 2, 2)}


@pytest.mark.parametrize(
    ("equation", "average", "cap", "layout"),
    [
        (ppo, "constant", CAP, {}),
        (gspo, "turn", 0, {}),
        (cispo, "token", 0, {}),
        pytest.param(ppo, "token", 0, {}, marks=slow),
        pytest.param(ppo, "turn", 0, {}, marks=slow),
        *(
            pytest.param(equation, average, cap, layout, marks=slow)
            for equation, average, cap in [
                (ppo, "constant", CAP),
                (gspo, "turn", 0),
                (cispo, "token", 0),
            ]
            for layout in (ONE_LONG_ROW, ON_A_MESH)
        ),
    ],
)
def test_a_loss_has_the_value_and_the_slope_of_its_equation(equation, average, cap, layout):
    settings = LossSettings(
        name=equation.__name__,
        clip=LOW,
        clip_high=HIGH,
        average="auto" if equation is gspo else average,
        sampler_weight_cap=cap,
    )
    grads, means = ours(settings, **layout)
    behind, here, ahead = (by_the_paper(moved(d), equation, average, cap) for d in (-1e-6, 0, 1e-6))
    assert 0.05 < means["clip_fraction"] < 0.95
    assert float(means["loss"]) == pytest.approx(here, rel=1e-4)
    slope = toy.flat(grads) @ toy.flat(DIRECTION["params"])
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)
