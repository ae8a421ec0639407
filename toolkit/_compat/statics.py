"""Keys for static arguments, under which what JAX worked out from them can be remembered."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from .jaxprs import JAX_DIR

_PLAIN = {type(None), bool, int, float, str}
_FLAX_DIR = os.path.join(os.path.dirname(os.path.dirname(JAX_DIR)), "flax", "")
_LIBRARIES = {"builtins", "flax", "jax", "ml_dtypes", "numpy"}


def key_of(value: object) -> Hashable | None:
    """A key that is equal only for values that do the same, or None if there is no telling.

    Numbers, dtypes, containers and the functions and layers of JAX and Flax have one. Arrays have
    none, and nor has anything that leads to the user's code, which must run on every call.
    """
    try:
        return _key(value)
    except (ValueError, RecursionError):  # A closure may have an empty cell, or hold itself.
        return None


def _key(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is tuple or kind is list:
        return kind, *map(_key, value)
    if kind is dict:
        return kind, *map(_key, value.items())
    if kind is types.FunctionType and value.__code__.co_filename.startswith((JAX_DIR, _FLAX_DIR)):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        is_nested = "<" in value.__code__.co_qualname
        defaults = (value.__defaults__, value.__kwdefaults__) if is_nested else None
        return id(value.__code__), _key(defaults), *map(_key, cells)
    if isinstance(value, (np.dtype, np.integer, np.floating, enum.Enum)):
        return kind, value
    if isinstance(value, type) and _is_from_libraries(value):
        return value
    if fields := _layer_fields(kind):
        return kind, *[_key(getattr(value, name)) for name in fields]
    raise ValueError


@functools.lru_cache(maxsize=256)
def _is_from_libraries(kind: type) -> bool:
    """A class that `nn.remat` makes says that it is Flax's, and inherits from the user's."""
    return all(base.__module__.partition(".")[0] in _LIBRARIES for base in kind.__mro__)


@functools.lru_cache(maxsize=256)
def _layer_fields(kind: type) -> list[str]:
    """The settings of a layer that comes with Flax Linen."""
    is_layer = kind.__module__.startswith("flax.linen.") and dataclasses.is_dataclass(kind)
    if not (is_layer and _is_from_libraries(kind)):
        return []
    return [f.name for f in dataclasses.fields(kind) if f.name not in ("parent", "name")]
