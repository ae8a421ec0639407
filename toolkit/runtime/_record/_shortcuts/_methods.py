"""The methods of arrays and tracers that only reshape or cast, and `**`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ...._compat import Function, Value, array_type, jaxprs, statics, tracing
from ..._array import LazyArray
from ..._op import Op
from .. import _interning
from .._transforms import TRACES

_METHODS = "astype", "reshape", "squeeze", "swapaxes", "transpose"
_state, _context = tracing.state, _interning.context
_UNCHANGED = object()


def install_methods(classes: Sequence[type]) -> None:
    methods = {name: _method(getattr(LazyArray, name), name == "astype") for name in _METHODS}
    for cls in classes:
        for name, method in {**methods, "__pow__": _power}.items():
            setattr(cls, name, method)


def _method(fn: Function, casts: bool) -> Function:
    @functools.wraps(fn, assigned=("__doc__",))
    def method(x: Value, /, *args: Any, **kwargs: Any) -> Any:
        trace = _state.trace
        now = _context() if type(trace) in TRACES else None
        if now is not None and (given := statics.key_of((args, kwargs) if kwargs else args)):
            if (op := now.table.get(key := (fn, x.aval, given))) is None:
                is_quiet = not casts or _is_quiet_cast(x, *args[:1], **kwargs)
                found = is_quiet and _operation(lambda x: fn(x, *args, **kwargs), x)
                op = now.table.put(key, found or False)
            if op is _UNCHANGED:
                return x
            if op and (results := trace.record(op, (x,))) is not None:
                return results[0]
        return fn(x, *args, **kwargs)

    return method


def _is_quiet_cast(x: Value, /, *args: Any, **kwargs: Any) -> bool:
    """JAX must warn on every call of a dtype that it narrows, or of a lost imaginary part."""
    wanted = args[0] if args else kwargs.get("dtype")
    try:
        is_exact = np.dtype(wanted) == jax.dtypes.canonicalize_dtype(wanted)
        return (is_exact or wanted is float or wanted is int) and np.dtype(x.dtype).kind != "c"
    except (TypeError, ValueError):
        return False


def _operation(fn: Function, x: Value) -> Op | object:
    """The primitive that `fn` binds. A real array's method binds it too, and shares the `Op`."""
    if (traced := _interning.trace_function(fn, [x.aval])) is None:
        return None
    jaxpr = jaxprs.open_jaxpr(traced[0])[0]
    if not jaxpr.eqns:
        return _UNCHANGED if jaxpr.outvars[0] is jaxpr.invars[0] else None
    eqn, *others = jaxpr.eqns
    if others or list(eqn.invars) != list(jaxpr.invars):
        return None
    return _interning.for_primitive(eqn.primitive, [x], eqn.params)


def _power(x: Value, y: Value) -> Any:
    if type(y) is int and getattr(x.aval.dtype, "kind", "") == "f":  # There is nothing to promote.
        return jax.lax.integer_pow(x, y)
    return array_type.ARRAY_OPERATORS["pow"](x, y)
