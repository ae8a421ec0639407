"""Recording an operator or an index that was seen before, without JAX's dispatch."""

from __future__ import annotations

from typing import Any

from ..._compat import Function, Value, array_type, interpreters, jaxprs, tracing
from .._array import LazyArray
from . import _indexing, _interning, _quick
from ._shortcuts import ARRAYS, SCALARS, install_methods
from ._transforms import TRACERS, TRACES

_OPERATORS = """add radd sub rsub mul rmul truediv rtruediv floordiv mod matmul rmatmul
    lt le gt ge eq ne and or xor"""
_state = tracing.state
_context = _interning.context


def _operator(name: str, reflected: bool) -> Function:
    fn = array_type.ARRAY_OPERATORS[name]
    in_order = (lambda y, x: fn(x, y)) if reflected else fn

    def operator(x: Value, y: Value, traceback: object = None) -> Any:
        trace, kind = _state.trace, type(y)
        if type(trace) in TRACES and (now := _context()) is not None:
            key: Any = name, x.aval, y.aval if kind in ARRAYS else kind
            op, operands = now.table.get(key), (y, x) if reflected else (x, y)
            if op is None and (kind in ARRAYS or kind in SCALARS):
                avals = list(map(jaxprs.typeof, operands))
                op = now.table.put(key, _interning.for_function(in_order, avals, now) or False)
            if op and (results := trace.record(op, operands, None, traceback)) is not None:
                return results[0]
        return fn(x, y)

    return operator


def install_operators() -> None:
    for name in _OPERATORS.split():
        reflected = name.startswith("r")  # Its operands are recorded as `jnp` would get them.
        operator = _operator(name, reflected)
        for cls in TRACERS:
            setattr(cls, f"__{name}__", operator)
        setattr(LazyArray, f"__{name}__", _quick.recorder(name, reflected, operator))
    for cls in TRACERS:
        interpreters.register_tracer(cls)
    install_methods([LazyArray, *TRACERS])
    LazyArray.__getitem__ = _indexing.getitem  # type: ignore[method-assign]
    LazyArray.at = property(_indexing.At)  # type: ignore[assignment]
