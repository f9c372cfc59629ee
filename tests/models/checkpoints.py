"""Runs a Hugging Face folder through our decoder."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.models import attention, hub, tensor_files, weights
from tests import toy


def load(folder, dtype=jnp.float32, **fields):
    decoder = toy.decoder(hub.read_architecture(folder), **fields)
    return decoder, tensor_files.load_params(folder, weights.layout(decoder, "params", dtype))


@functools.partial(jax.jit, static_argnums=0)
def _logits(decoder, params, tokens):
    length = tokens.shape[1]
    positions = jnp.arange(length)[None]
    attend = attention.over_forest(decoder, "plain", jnp.full((1, length), length), positions)
    variables = {"params": params}
    hidden, _ = decoder.apply(variables, tokens, positions, attend)
    return hidden @ decoder.head(variables).T


def logits_of(folder, tokens):
    return np.asarray(_logits(*load(folder), np.array([tokens])))[0]
