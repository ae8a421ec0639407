"""JAX's own jitted functions and custom rules, each recorded as one operation."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ...._compat import Function, Value, interpreters, jaxprs, tracing
from ..._array import LazyArray
from ..._contexts import Context
from .. import _changing_statics, _interning, _quick
from .._transforms import TRACERS, TRACES

# The kinds of operand that have an `aval`, and those that are numbers.
ARRAYS = {LazyArray, tracing.RealArray, *TRACERS, interpreters.BatchTracer, interpreters.JVPTracer}
SCALARS = {bool, int, float, complex, np.float32, np.float64, np.int32, np.int64}

_NONE: Any = type(None)
_NOT_OURS = None, None, None
_state = tracing.state
_context, _traceback = _interning.context, tracing.traceback_here
_record_unary = _quick.recorder(None, False, lambda *_: None)


def record_call_of(fun: Function, info: Any, run: Function, args: Any, kwargs: Any) -> Any:
    """The result of calling one of JAX's own functions, or None to leave the call to JAX."""
    trace = _state.trace
    if type(trace) not in TRACES:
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
        if not all(map(_is_jax_own, [fun, *filter(callable, jax.tree.leaves(list(given)))])):
            return None
        entry = now.table.put(key, _trace_call(fun, info, run, args, kwargs, operands, now))
    op, tree, _ = entry
    if op is None or (results := trace.record(op, operands, None, traceback)) is None:
        return None
    if unary and tree is None and (short := (name, args[0].aval, _NONE)) not in now.table:
        now.table.put(short, op)
    return results[0] if tree is None else tree.unflatten(results)


def _signature(name: Any, info: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A call's key and its operands. There is no key if an argument is nested."""
    key: list[Any] = [*name]
    operands = []
    for position, x in enumerate(args):
        kind = type(x)
        if x is None or position in info.static_argnums:
            key.append((kind, x))
        elif kind in ARRAYS or kind in SCALARS:
            key.append(x.aval if kind in ARRAYS else kind)
            operands.append(x)
        elif (kind is list or kind is tuple) and ARRAYS.issuperset(map(type, x)):
            key.append((kind, *[item.aval for item in x]))
            operands += x
        elif _is_numpy_data(x):
            key.append((x.shape, x.dtype))
            operands.append(x)
        else:
            return None, ()
    for keyword, x in kwargs.items():
        kind = type(x)
        if x is None or keyword in info.static_argnames:
            key.append((keyword, kind, x))
        elif kind in ARRAYS or kind in SCALARS:
            key.append((keyword, x.aval if kind in ARRAYS else kind))
            operands.append(x)
        else:
            return None, ()
    return tuple(key), operands


def _is_numpy_data(x: object) -> bool:
    return type(x) is np.ndarray and x.dtype.char in "?bhilBHILefd"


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

        def filled(x: Any, is_static: bool) -> Any:
            return x if is_static else jax.tree.map(lambda _: next(given), x)

        by_position = tuple(filled(x, i in info.static_argnums) for i, x in enumerate(args))
        by_name = {name: filled(x, name in info.static_argnames) for name, x in kwargs.items()}
        leaves, tree = jax.tree.flatten(run(fun, info, by_position, by_name))
        trees.append(None if jax.tree_util.treedef_is_leaf(tree) and leaves else tree)
        return leaves

    avals = list(map(jaxprs.typeof, operands))
    op = _interning.for_function(flat, avals, now) if tracing.only_computes(info) else None
    if op is not None and (op.contents.control_flow or not op.outs):
        op = None
    return op, trees[0] if op else None, (fun, info)  # The key holds their ids.
