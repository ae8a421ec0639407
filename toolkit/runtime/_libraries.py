"""Adjustments to the libraries that are in use, which last as long as the patches of JAX."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from typing import Any

import jax

from .._compat import hooks, tracing
from ._array import LazyArray

# These compare arrays by `type`, which no subclass of `jax.Array` can satisfy.
_COMPARE_TYPES = "equinox._serialisation", "equinox._tree"
# On every call of a model, this traces each parameter's initializer to check its shape.
_CHECKS_SHAPES = "flax.core.scope"


class _AsType(type):
    def __call__(cls, value: Any) -> type:  # type: ignore[override]
        return tracing.RealArray if type(value) is LazyArray else type(value)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(metaclass=_AsType):
    """The built-in `type`, to which a lazy array is an ordinary one."""


def _eval_shape(fn: Any, *args: Any, **kwargs: Any) -> Any:
    if not (args or kwargs) and hasattr(tracing.state.trace, "session"):
        with contextlib.suppress(Exception):  # JAX's own path raises the error that users know.
            return tracing.shapes_of(fn)
    return jax.eval_shape(fn, *args, **kwargs)


def adapt() -> None:
    for name in _COMPARE_TYPES:
        if (module := sys.modules.get(name)) and "type" not in vars(module):
            hooks.patch(module, "type", _Type)
    if getattr(module := sys.modules.get(_CHECKS_SHAPES), "jax", None) is jax:
        quicker = types.ModuleType("jax")
        vars(quicker).update(eval_shape=_eval_shape, __getattr__=functools.partial(getattr, jax))
        hooks.patch(module, "jax", quicker)
