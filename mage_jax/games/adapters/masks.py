"""Reads an action mask in Gymnasium's forms, or in the flat one of Stable-Baselines3 (SB3)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Dimensions = Sequence[Sequence[int]]  # The values that each number of an action may have.


def dimensions_of(spaces: Any, space: Any) -> Dimensions:
    """Those of a discrete `space`, and none of any other. `spaces` is `gymnasium.spaces`."""
    if isinstance(space, spaces.MultiBinary):
        return [[0, 1]] * math.prod(space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        pairs = zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True)
        return [range(start, start + size) for start, size in pairs]
    return []


def allowed_values(spaces: Any, space: Any, mask: Any) -> Dimensions | None:
    """What `mask` leaves of each dimension of `space`, or None if it has no form that says so.

    A dimension of which nothing is left keeps its first value, as in Gymnasium's `sample`.
    """
    if not (dimensions := dimensions_of(spaces, space)):
        return None
    is_binary = isinstance(space, spaces.MultiBinary)
    if is_binary and (bits := _array(mask, space.shape, (0, 1, 2))) is not None:
        return [[0, 1] if bit == 2 else [int(bit)] for bit in bits.ravel()]
    flat = flags(mask, sum(map(len, dimensions)))
    if flat is None and isinstance(space, spaces.MultiDiscrete):
        flat = _nested_flags(mask, space.nvec)
    if flat is None:
        return None
    unread = iter(flat)
    return [[value for value in values if next(unread)] or values[:1] for values in dimensions]


def flags(mask: Any, count: int) -> list[bool] | None:
    """`mask` as `count` flags, or None if it is anything else."""
    array = _array(mask, (count,), (0, 1))
    return None if array is None else array.astype(bool).tolist()


def _nested_flags(mask: Any, sizes: np.ndarray) -> list[bool] | None:
    """The flags of a mask that is nested as `sizes` is, with an array for each dimension."""
    if sizes.ndim == 0:
        return flags(mask, int(sizes))
    is_sequence = isinstance(mask, tuple | list) or (isinstance(mask, np.ndarray) and mask.ndim)
    if not is_sequence or len(mask) != len(sizes):
        return None
    parts = [part for part in map(_nested_flags, mask, sizes) if part is not None]
    return list(itertools.chain(*parts)) if len(parts) == len(sizes) else None


def _array(mask: Any, shape: tuple[int, ...], values: tuple[int, ...]) -> np.ndarray | None:
    try:
        array = np.asarray(mask)
    except ValueError:  # Its parts differ in length.
        return None
    fits = array.shape == shape and array.dtype.kind in "biuf" and np.isin(array, values).all()
    return array if fits else None
