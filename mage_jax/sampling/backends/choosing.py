"""Which back end suits a model on its devices."""

import jax.numpy as jnp

from mage_jax.models import sharding
from mage_jax.models.decoder import Decoder
from mage_jax.sampling.backends import cpu, gpu, tpu
from mage_jax.sampling.backends.gathered import Gathered
from mage_jax.sampling.cache import CacheBackend
from mage_jax.sampling.shapes import is_slow

_TRITON_HEAD_SIZES = (16, 32, 64, 128, 256)


def choose_backend(decoder: Decoder, attention: str) -> CacheBackend:
    """`attention` is the config field `model.attention`."""
    platform = sharding.platform(decoder.mesh)
    if platform == "cpu" and decoder.mesh.size == 1:
        # Unstacking adds any adapter in, which bfloat16 would round away.
        return cpu.Piecewise(unstacked=is_slow(decoder) and decoder.dtype == jnp.float32)
    if platform == "gpu" and attention == "auto":
        takes = decoder.architecture.head_size in _TRITON_HEAD_SIZES
        return gpu.Triton() if takes and gpu.has_triton() else gpu.InPlace()
    if platform == "tpu" and attention == "auto" and tpu.tiles(decoder):
        return tpu.Paged()
    return Gathered()
