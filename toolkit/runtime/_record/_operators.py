"""Recording an operator or a `jnp` function that was seen before, without JAX's dispatch."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import jax

from ..._compat import Function, Value, array_type, jaxprs, tracing
from .._array import LazyArray
from .._contexts import Context
from . import _changing_statics, _indexing, _interning, _quick
from ._grad import Tape, Taped
from ._lazy_trace import LazyTrace

_OPERATORS = """add radd sub rsub mul rmul truediv rtruediv floordiv mod matmul rmatmul
    lt le gt ge eq ne and or xor"""
_TRACES = {LazyTrace, Tape}
_ARRAYS = {LazyArray, tracing.RealArray, Taped}
_SCALARS = {bool, int, float, complex}
_NONE: Any = type(None)
_NOT_OURS = None, None, None
_state = tracing.state
_context, _traceback = _interning.context, tracing.traceback_here
_record_unary = _quick.recorder(None, False, lambda *_: None)


def _operator(name: str, reflected: bool) -> Function:
    fn = array_type.ARRAY_OPERATORS[name]
    in_order = (lambda y, x: fn(x, y)) if reflected else fn

    def operator(x: Value, y: Value, traceback: object = None) -> Any:
        trace, kind = _state.trace, type(y)
        if type(trace) in _TRACES and (now := _context()) is not None:
            key: Any = name, x.aval, y.aval if kind in _ARRAYS else kind
            op, operands = now.table.get(key), (y, x) if reflected else (x, y)
            if op is None and (kind in _ARRAYS or kind in _SCALARS):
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
        setattr(Taped, f"__{name}__", operator)
        setattr(LazyArray, f"__{name}__", _quick.recorder(name, reflected, operator))
    LazyArray.__getitem__ = _indexing.getitem  # type: ignore[method-assign]
    LazyArray.at = property(_indexing.At)  # type: ignore[assignment]


def record_call_of(fun: Function, info: Any, run: Function, args: Any, kwargs: Any) -> Any:
    """The result of calling one of JAX's own functions, or None to leave the call to JAX."""
    trace = _state.trace
    if type(trace) not in _TRACES:
        return None
    name, traceback = (id(info), id(fun)), _traceback()
    unary = len(args) == 1 and not kwargs and type(args[0]) is LazyArray and not info.static_argnums
    if unary and (result := _record_unary(args[0], None, name, traceback)) is not None:
        return result
    if (now := _context()) is None:
        return None
    if info.static_argnums and tracing.is_static_roll(fun) and len(args) == 3:
        general = (
            _changing_statics.generalize_roll(trace.session, *args) if _is_jax_own(fun) else None
        )
        if results := trace.record_general(general):
            return results[0]
    key, operands = _signature(name, info, args, kwargs)
    try:
        entry = now.table.get(key) if key else _NOT_OURS
    except TypeError:
        return None
    if entry is None:
        given = (x for x in (*args, *kwargs.values()) if not isinstance(x, type))
        if not _is_jax_own(fun) or any(map(callable, jax.tree.leaves(list(given)))):
            return None
        entry = now.table.put(key, _trace_call(fun, info, run, args, kwargs, operands, now))
    op, tree, _ = entry
    if op is None or (results := trace.record(op, operands, None, traceback)) is None:
        return None
    if unary and tree is None and (short := (name, args[0].aval, _NONE)) not in now.table:
        now.table.put(short, op)
    return results[0] if tree is None else tree.unflatten(results)


def _signature(name: Any, info: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A call's key and its operands. There is no key if an argument is a tree or NumPy's."""
    key: list[Any] = [*name]
    operands = []
    for position, x in enumerate(args):
        kind = type(x)
        if x is None or position in info.static_argnums:
            key.append((kind, x))
        elif kind in _ARRAYS or kind in _SCALARS:
            key.append(x.aval if kind in _ARRAYS else kind)
            operands.append(x)
        else:
            return None, ()
    for keyword, x in kwargs.items():
        if x is not None and keyword not in info.static_argnames:
            return None, ()
        key.append((keyword, type(x), x))
    return tuple(key), operands


def _is_jax_own(fun: Function) -> bool:
    """Whether it is defined at the top of one of JAX's modules. A wrapper only has such a name."""
    if isinstance(fun, types.FunctionType):
        code = fun.__code__
        return code.co_filename.startswith(jaxprs.JAX_DIR) and "<" not in code.co_qualname
    module = getattr(fun, "__module__", None) or ""
    defined = getattr(sys.modules.get(module), getattr(fun, "__name__", ""), None)
    return module.startswith("jax.") and defined is fun


def _trace_call(
    fun: Function,
    info: Any,
    run: Any,
    args: Any,
    kwargs: Any,
    operands: Sequence[Value],
    now: Context,
) -> tuple[Any, Any, Any]:
    trees: list[Any] = []

    def flat(*values: Value) -> list[Value]:
        given = iter(values)
        static = info.static_argnums
        filled = [x if x is None or i in static else next(given) for i, x in enumerate(args)]
        leaves, tree = jax.tree.flatten(run(fun, info, tuple(filled), kwargs))
        trees.append(None if jax.tree_util.treedef_is_leaf(tree) and leaves else tree)
        return leaves

    avals = list(map(jaxprs.typeof, operands))
    op = _interning.for_function(flat, avals, now) if tracing.only_computes(info) else None
    if op is not None and (op.contents.control_flow or not op.outs):
        op = None
    return op, trees[0] if op else None, (fun, info)  # The key holds their ids.
