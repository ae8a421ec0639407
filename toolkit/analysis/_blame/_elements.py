"""Sets of elements, held as boolean masks on the host."""

from __future__ import annotations

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..._compat import Value
from ..._values import is_inexact

Index = tuple[int, ...]


def to_host(value: Value) -> np.ndarray:
    """The whole of an array. When it spans processes, every one of them must ask."""
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = multihost_utils.process_allgather(value, tiled=True)
    array = np.asarray(value)
    narrow = is_inexact(array.dtype) and array.itemsize < 4
    return array.astype(np.float32) if narrow else array


def first(mask: np.ndarray) -> Index:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def only(index: Index, shape: Index) -> np.ndarray:
    mask = np.zeros(shape, bool)
    mask[index] = True
    return mask


def unbroadcast(mask: np.ndarray, shape: Index) -> np.ndarray:
    """The elements of an array of this shape that broadcasting puts under `mask`."""
    mask = np.asarray(mask.any(axis=tuple(range(mask.ndim - len(shape)))))
    stretched = tuple(axis for axis, size in enumerate(shape) if size != mask.shape[axis])
    return np.broadcast_to(mask.any(axis=stretched, keepdims=True), shape)
