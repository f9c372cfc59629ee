import contextlib

import jax
import numpy as np
import pytest
from etils import epath

from mage_jax import RunError
from mage_jax.models import sharding
from mage_jax.workdir.checkpoints import CheckpointStore, DamagedCheckpoint
from mage_jax.workdir.layout import Workdir

WEIGHT = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


def split_over(fsdp, tensor):
    mesh = sharding.make_mesh(jax.devices()[: fsdp * tensor], 1, fsdp, tensor)
    return sharding.for_weight(("width", "mlp"), WEIGHT.shape, mesh)


def layout(where, shape=WEIGHT.shape):
    return {"trained": {"weight": jax.ShapeDtypeStruct(shape, WEIGHT.dtype, sharding=where)}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = epath.Path(tmp_path_factory.mktemp("store"))
    with contextlib.closing(CheckpointStore(folder)) as store:
        weight = jax.device_put(WEIGHT, split_over(4, 2))
        store.save(5, {"trained": {"weight": weight}}, {"note": 1})
        weight.delete()  # As the next update does, while the save is still being written.
    with contextlib.closing(CheckpointStore(folder, read_only=True)) as store:
        yield store


@pytest.mark.parametrize("mesh", [(1, 1), (1, 4), (8, 1)])
def test_what_eight_devices_saved_loads_on_any_other_mesh(store, mesh):
    arrays, notes = store.restore(5, layout(split_over(*mesh)))
    assert arrays["trained"]["weight"].sharding == split_over(*mesh) and notes == {"note": 1}
    np.testing.assert_array_equal(arrays["trained"]["weight"], WEIGHT)


@pytest.mark.parametrize(("step", "shape"), [(4, (8, 16)), (5, (8, 32))])
def test_a_missing_step_or_another_shape_is_never_made_up(store, step, shape):
    with pytest.raises(DamagedCheckpoint, match=f"{step}: "):
        store.restore(step, layout(split_over(1, 1), shape))


def test_a_path_with_any_other_punctuation_holds_a_checkpoint(tmp_path):
    workdir = Workdir(tmp_path / "a!\"#$%41&'()+,:;<=>@]^_`{|}~ \t\nb.")
    with contextlib.closing(CheckpointStore(workdir.checkpoints)) as store:
        store.save(1, {"trained": {"weight": jax.device_put(WEIGHT)}}, {})
        store.wait()
        arrays, _ = store.restore(1, layout(split_over(1, 1)))
    np.testing.assert_array_equal(arrays["trained"]["weight"], WEIGHT)


@pytest.mark.parametrize(
    "error", [ValueError("UNAVAILABLE: HTTP response code 503"), OSError(116, "Stale file handle")]
)
def test_a_failure_of_the_network_is_not_taken_for_damage(store, monkeypatch, error):
    def unavailable(*_, **__):
        raise error

    monkeypatch.setattr("orbax.checkpoint.CheckpointManager.restore", unavailable)
    with pytest.raises(RunError, match="try again"):
        store.restore(1, {})
