"""Every back end against plain attention, and that against a softmax over each node's ancestors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from mage_jax.forest import Forest
from mage_jax.models import attention
from tests import toy

interpreted_splash = functools.partial(attention.splash, interpret=True)


def tree_ends(seed, length):
    """Branches that share prefixes of many lengths, and then padding."""
    forest, trunk = Forest(), toy.words(seed, length // 2)
    for index, shared in enumerate([length // 2, length // 3, 5, 0]):
        forest.add(trunk[:shared] + toy.words(seed + 10 + index, length // 10))
    return forest.ends() + list(range(len(forest) + 1, length + 1))


def inputs(queries, keys, size=64, rows=2, dtype=np.float32):
    """The queries are the last nodes of each row's tree, as in a prefill after cached pages."""
    random = np.random.default_rng(0)
    shapes = [(rows, queries, 4, size), (rows, keys, 2, size), (rows, keys, 2, size)]
    ends = np.array([tree_ends(row, keys) for row in range(rows)])
    mask = attention.tree_mask(np.tile(np.arange(keys - queries, keys), (rows, 1)), ends)
    return *(random.standard_normal(shape).astype(dtype) for shape in shapes), mask


@functools.partial(jax.jit, static_argnums=0)
def values_and_gradients(backend, queries, keys, values, mask):
    mixed, pull_back = jax.vjp(lambda *arrays: backend(*arrays, mask), queries, keys, values)
    return mixed, *pull_back(queries[..., ::-1])


def assert_matches_plain(backend, arrays, tolerance=1e-5):
    expected = values_and_gradients(attention.plain, *arrays)
    for ours, plain in zip(values_and_gradients(backend, *arrays), expected, strict=True):
        assert toy.relative_error(np.float32(ours), np.float32(plain)) < tolerance


def test_the_tree_mask_shows_ancestors_alone():
    mask = attention.tree_mask(np.array([[0, 1, 2, 3]]), np.array([[3, 2, 3, 4]]))
    np.testing.assert_array_equal(mask[0], [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]])


def test_plain_attention_is_a_softmax_over_the_visible_keys():
    queries, keys, values, mask = arrays = jax.device_get(inputs(128, 128))
    mixed = np.asarray(values_and_gradients(attention.plain, *arrays)[0])
    for row, node, head in np.ndindex(mixed.shape[:3]):
        seen = (row, mask[row, node], head // 2)
        odds = np.exp(keys[seen] @ queries[row, node, head] / 8)
        assert np.abs(mixed[row, node, head] - odds @ values[seen] / odds.sum()).max() < 1e-5


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(128, 384), pytest.param(384, 384, marks=pytest.mark.slow)],
)
def test_splash_matches_plain_attention(queries, keys):
    assert_matches_plain(interpreted_splash, inputs(queries, keys))


@pytest.mark.parametrize("tensor", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_splash_matches_plain_attention_on_a_mesh(tensor):
    """Two KV heads split over two devices, but not over four."""
    backend = attention.per_device(interpreted_splash, toy.mesh(1, 2, tensor), kv_heads=2)
    assert_matches_plain(backend, inputs(128, 128))


@pytest.mark.parametrize(("queries", "causal"), [(128, False), (384, True)])
def test_the_cudnn_call_means_plain_attention(monkeypatch, queries, causal):
    """JAX's own implementation stands in for cuDNN's, and gets the same arguments."""
    real = jax.nn.dot_product_attention

    def on_cpu(*arrays, implementation, **options):
        assert implementation == "cudnn"
        return real(*arrays, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_cpu)
    cudnn = functools.partial(attention.cudnn, causal=causal)
    backend = attention.per_device(cudnn, toy.mesh(1, 2, 2), kv_heads=2)
    assert_matches_plain(backend, inputs(queries, 384))


@pytest.mark.skipif(
    jax.default_backend() != "gpu", reason="needs a GPU: run pytest with --noconftest there"
)
@pytest.mark.parametrize(("queries", "keys"), [(128, 384), (384, 384)])
def test_cudnn_matches_plain_attention(queries, keys):
    backend = attention.choose_backend("auto", toy.mesh(), causal=queries == keys)
    assert_matches_plain(backend, inputs(queries, keys, dtype=jnp.bfloat16), tolerance=2e-2)


@pytest.mark.parametrize(("queries", "keys", "causal"), [(300, 300, True), (160, 256, False)])
def test_the_cpus_blocks_match_plain_attention(queries, keys, causal):
    assert_matches_plain(
        functools.partial(attention.cpu_blocks, causal=causal), inputs(queries, keys)
    )


@pytest.mark.parametrize(("queries", "keys", "causal"), [(300, 300, True), (160, 256, False)])
def test_an_accelerators_blocks_match_plain_attention(queries, keys, causal, monkeypatch):
    monkeypatch.setattr(attention, "_ACCELERATOR_BLOCK", 128)
    backend = functools.partial(attention.accelerator_blocks, causal=causal)
    assert_matches_plain(backend, inputs(queries, keys))


def test_causal_blocks_skip_what_lies_above_the_diagonal():
    """Eight blocks leave 9/16 of the square."""
    arrays = [jax.ShapeDtypeStruct((1, 4096, heads, 64), jnp.float32) for heads in (4, 2, 2)]
    mask = jax.ShapeDtypeStruct((1, 4096, 4096), bool)

    def flops(causal):
        backend = functools.partial(attention.accelerator_blocks, causal=causal)
        return values_and_gradients.lower(backend, *arrays, mask).cost_analysis()["flops"]

    assert flops(True) / flops(False) == pytest.approx(9 / 16, abs=0.01)


def test_the_learner_asks_cudnn_for_causal_attention_under_its_mask(monkeypatch):
    """Only from 0.12.2 does JAX leave out the gradient of a boolean mask."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(attention.sharding, "platform", lambda mesh: "gpu")
    backend = attention.choose_backend("auto", toy.mesh(), causal=True)
    traced = values_and_gradients.trace(backend, *inputs(256, 256, dtype=jnp.bfloat16))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    (backward,) = (line for line in lines if "__cudnn$fmha" in line and "Backward" in line)
    assert "CAUSAL" in backward
    arguments, _, results = backward.rpartition("->")
    assert "256x256xbf16" in arguments
    assert ("256x256" in results) == (jax.__version_info__ < (0, 12, 2))
