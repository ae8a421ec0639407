"""Recording `x[index]` and `x.at[index]` as one operation each, without JAX's index arithmetic.

An integer in the index is an operand, so a loop over elements has one operation and not hundreds.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._compat import Function, Jaxpr, Value, array_type, tracing
from .._array import LazyArray
from .._op import Op
from .._segment import Shown
from . import _interning
from ._lazy_trace import LazyTrace

_VALUES = {LazyArray, tracing.RealArray, float}
_INTEGERS = {int, np.int32, np.int64}
_BOUNDS = {int, type(None)}
_state = tracing.state


def _parsed(items: Sequence[Any], shape: Sequence[int]) -> tuple[tuple[Any, ...], list[int]] | None:
    """A key for an index, and its integers, counted from 0. None leaves the index to JAX.

    A slice must be measured from the ends, such as `1:-1`. Any other may be a window that moves.
    """
    key, numbers, axis = list[Any](), [], 0
    for item in items:
        if type(item) in _INTEGERS:
            if not (0 <= axis < len(shape) and -shape[axis] <= item < shape[axis] < 2**31):
                return None
            numbers.append(int(item) % shape[axis])
            item = int
        elif type(item) is slice:
            item = item.start, item.stop, item.step
            if not _BOUNDS.issuperset(map(type, item)):
                return None
            if item[1] is not None and not (-4 <= item[1] < 0 <= (item[0] or 0)):
                return None
        elif item is ...:
            axis += len(shape) - sum(x is not None for x in items)
        elif item is not None:
            return None
        axis += item is not None
        key.append(item)
    return tuple(key), numbers


def _apply(method: str, index: Any, x: Value, *values: Value) -> Value:
    """What JAX itself does."""
    if method == "get":
        return array_type.ARRAY_OPERATORS["getitem"](x, index)
    return getattr(array_type.IndexUpdate(x, index), method)(*values)


def _with_operands(method: str, key: Sequence[Any], x: Value, *rest: Value) -> Value:
    values, numbers = rest[: method != "get"], iter(rest[method != "get" :])
    index = tuple(next(numbers) if k is int else slice(*k) if type(k) is tuple else k for k in key)
    if int not in key:
        return _apply(method, index, x, *values)
    indexed = array_type.IndexUpdate(x, index)
    return getattr(indexed, method)(*values, wrap_negative_indices=False)


def _as_written(method: str, index: Any, op: Op) -> Jaxpr:
    arity = 1 + (method != "get")
    return tracing.to_jaxpr(lambda *args: [_apply(method, index, *args[:arity])], op.ins)


def _record(method: str, index: Any, x: LazyArray, *values: Value) -> Value:
    trace, items = _state.trace, index if type(index) is tuple else (index,)
    is_known = type(trace) is LazyTrace and _VALUES.issuperset(map(type, values))
    if is_known and (parsed := _parsed(items, x.aval.shape)):
        key, numbers = parsed
        # On several devices, an integer that is an operand may give another sharding.
        if not (numbers and type(x._segment.places.get(x._slot)) is tuple):
            args, fn = (x, *values, *numbers), functools.partial(_with_operands, method, key)
            if op := _interning.memoized((method, key), fn, args):
                exact = functools.partial(_as_written, method, index, op)
                shown = Shown(tracing.source.context, exact, True) if numbers else None
                if (results := trace.record(op, args, shown)) is not None:
                    return results[0]
    return _apply(method, index, x, *values)


def getitem(x: LazyArray, index: Any) -> Value:
    return _record("get", index, x)


def _update(method: str) -> Function:
    def update(self: Any, values: Value, *args: Any, **options: Any) -> Value:
        if args or options:
            return getattr(array_type.IndexUpdate, method)(self, values, *args, **options)
        return _record(method, self.index, self.array, values)

    return update


class _Update(array_type.IndexUpdate):
    __slots__ = ()
    set, add, multiply, min, max = map(_update, ("set", "add", "multiply", "min", "max"))


class At(array_type.At):
    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return _Update(self.array, index)
