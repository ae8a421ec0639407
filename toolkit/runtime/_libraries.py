"""Libraries that compare arrays by `type`, which no subclass of `jax.Array` can satisfy."""

from __future__ import annotations

import sys
from typing import Any

from .._compat import hooks, tracing
from ._array import LazyArray

_COMPARE_TYPES = "equinox._serialisation", "equinox._tree"


class _AsType(type):
    def __call__(cls, value: Any) -> type:  # type: ignore[override]
        return tracing.RealArray if type(value) is LazyArray else type(value)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(metaclass=_AsType):
    """The built-in `type`, to which a lazy array is an ordinary one."""


def adapt() -> None:
    for name in _COMPARE_TYPES:
        if (module := sys.modules.get(name)) and "type" not in vars(module):
            hooks.patch(module, "type", _Type)
