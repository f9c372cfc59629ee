"""Moves weights between the decoder's stacked layout and Hugging Face's safetensors files."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import traverse_util

from mage_jax.errors import UserError
from mage_jax.models.hub import read_json

Name = tuple[str, ...]  # The path of a weight in the `params` collection.
# How multimodal checkpoints name their parts, in transformers 4 or 5.
_IMAGE_PART = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_TEXT_PART = {"language_model.": "", "model.language_model.": "model."}
_BLOCKS = {
    **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mlp"),
    **dict.fromkeys(("input_linear", "output_linear"), "shared_mlp"),
}


def tensor_names(name: Name, shape: tuple[int, ...]) -> list[str]:
    """The tensors that make up a weight: one for each layer, or just one."""
    if name[0] != "layers":
        return ["lm_head.weight" if name[0] == "lm_head" else f"model.{name[0]}.weight"]
    _, module, leaf = name
    if not module.endswith("layernorm"):
        module = f"{_BLOCKS.get(module, 'self_attn')}.{module}"
    return [f"model.layers.{index}.{module}.{leaf}" for index in range(shape[0])]


def load_params(folder: Path, layout: Any) -> Any:
    """Reads the weights into `layout`. Each host reads only the slices that its devices hold."""
    wanted = traverse_util.flatten_dict(layout)
    with contextlib.ExitStack() as stack:
        tensors = _open_tensors(folder, stack)
        _check(folder, tensors, wanted)
        params = {
            name: jax.make_array_from_callback(
                spec.shape, spec.sharding, functools.partial(_read, folder, tensors, name, spec)
            )
            for name, spec in wanted.items()
        }
    return traverse_util.unflatten_dict(params)


def to_tensors(params: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The inverse of `load_params`, for weights on this host."""
    for name, weight in traverse_util.flatten_dict(params).items():
        weight = np.asarray(weight)
        pieces = [layer.T for layer in weight] if name[0] == "layers" else [weight]
        for tensor, piece in zip(tensor_names(name, weight.shape), pieces, strict=True):
            yield tensor, np.ascontiguousarray(piece)


def open_file(path: Path, stack: contextlib.ExitStack, prefix: str = "") -> dict[str, Any]:
    """The language model's tensors, still unread, named as in a model that is text alone.

    Args:
      prefix: What to remove from the start of each name first.
    """
    try:
        reader = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read the weights in {path}: {error}") from error
    tensors = {}
    for stored in reader.keys():  # noqa: SIM118
        name = stored.removeprefix(prefix)
        for multimodal, plain in _TEXT_PART.items():
            if name.startswith(multimodal):
                name = plain + name.removeprefix(multimodal)
        if not _IMAGE_PART.match(name):
            tensors[name] = reader.get_slice(stored)
    return tensors


def finite(folder: Path, name: str, values: np.ndarray) -> np.ndarray:
    """`values`, if all are finite. An infinite weight can rule an action out without any NaN."""
    if not np.isfinite(values).all():
        raise UserError(
            f"{name} in {folder} holds an infinity or a NaN, so the model's logits are not finite."
        )
    return values


def _open_tensors(folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    index = folder / "model.safetensors.index.json"
    files = {"model.safetensors"}
    if index.exists() and not (folder / "model.safetensors").exists():  # As in transformers.
        files = set(read_json(index).get("weight_map", {}).values())
    tensors: dict[str, Any] = {}
    for file in sorted(files):
        tensors |= open_file(folder / file, stack)
    return tensors


def _check(folder: Path, tensors: dict[str, Any], wanted: dict[Name, Any]) -> None:
    shapes = {
        tensor: spec.shape[:0:-1] if name[0] == "layers" else spec.shape
        for name, spec in wanted.items()
        for tensor in tensor_names(name, spec.shape)
    }
    # Some checkpoints store a tied head again, or rotary tables that are derived anyway.
    extra = {
        name
        for name in tensors.keys() - shapes.keys()
        if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq")
    }
    for problem, names in (("lacks", shapes.keys() - tensors.keys()), ("has unexpected", extra)):
        if names:
            listed = ", ".join(sorted(names)[:3]) + ", …" * (len(names) > 3)
            raise UserError(f"The model in {folder} {problem} tensors: {listed}.")
    for name, shape in shapes.items():
        if (found := tuple(tensors[name].get_shape())) != shape:
            raise UserError(f"{name} in {folder} is {found}, but config.json implies {shape}.")
    if "lm_head.weight" in tensors.keys() - shapes.keys():
        head, embedding = tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]
        if not np.array_equal(head[:], embedding[:]):
            raise UserError(
                f"The model in {folder} ties its embeddings, but stores a different lm_head. Set"
                " tie_word_embeddings to false in its config.json."
            )


def _read(folder: Path, tensors: dict[str, Any], name: Name, spec: Any, index: Any) -> np.ndarray:
    index = tuple(
        slice(*cut.indices(size)[:2]) for cut, size in zip(index, spec.shape, strict=True)
    )
    names = tensor_names(name, spec.shape)
    if name[0] != "layers":
        return finite(folder, names[0], tensors[names[0]][index]).astype(spec.dtype)
    # PyTorch stores a matrix as [out, in].
    layers = [finite(folder, n, tensors[n][index[:0:-1]]).T for n in names[index[0]]]
    return np.stack(layers).astype(spec.dtype)
