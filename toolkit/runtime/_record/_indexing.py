"""Recording `x[index]` and `x.at[index]` as one operation each, without JAX's index arithmetic.

An integer or an array in the index is an operand, so a loop over elements has one operation and not
hundreds.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._compat import Function, Jaxpr, Value, array_type, tracing
from .._array import ARRAY_CLASSES, LazyArray
from .._op import Op
from .._segment import Shown
from . import _interning
from ._lazy_trace import LazyTrace

_VALUES = {*ARRAY_CLASSES, float}
_INTEGERS = {int, np.int32, np.int64}
_BOUNDS = {int, type(None)}
_state = tracing.state


class _ParsedIndex(NamedTuple):
    key: tuple[Any, ...]  # Its items, with `int` and `np.ndarray` in the place of the operands.
    arrays: list[Value]
    numbers: list[int]  # Counted from 0.


def _parsed(items: Sequence[Any], shape: Sequence[int]) -> _ParsedIndex | None:
    """None leaves the index to JAX.

    A slice must be measured from the ends, such as `1:-1`. Any other may be a window that moves.
    """
    key, arrays, numbers, axis = list[Any](), [], [], 0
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
        elif _is_array(item, "iu"):
            arrays.append(item)
            item = np.ndarray
        elif item is not None:
            return None
        axis += item is not None
        key.append(item)
    return _ParsedIndex(tuple(key), arrays, numbers)


def _is_array(x: Value, kinds: str) -> bool:
    """Whether it is an array with such a dtype. JAX takes a NumPy scalar for a static number."""
    is_array = type(x) in ARRAY_CLASSES or (type(x) is np.ndarray and x.ndim > 0)
    return is_array and getattr(x.dtype, "kind", "?") in kinds


def _is_spread(x: Value) -> bool:
    if type(x) is LazyArray and x._real is None:
        return type(x._segment.places.get(x._slot)) is tuple
    return type(x) in ARRAY_CLASSES and x.committed and type(x.sharding) is not tracing.OneDevice


def _apply(method: str, index: Any, x: Value, *values: Value) -> Value:
    """What JAX itself does."""
    if method == "get":
        return array_type.ARRAY_OPERATORS["getitem"](x, index)
    return getattr(array_type.IndexUpdate(x, index), method)(*values)


def _filled(key: Sequence[Any], operands: Sequence[Value]) -> tuple[Any, ...]:
    """The index for a key, given its arrays and then its integers."""
    count = key.count(np.ndarray)
    given = {np.ndarray: iter(operands[:count]), int: iter(operands[count:])}
    return tuple(
        next(given[k]) if k in given else slice(*k) if type(k) is tuple else k for k in key
    )


def _with_operands(method: str, key: Sequence[Any], *args: Value) -> Value:
    arity = 1 + (method != "get")
    index = _filled(key, args[arity:])
    if int not in key or np.ndarray in key:
        return _apply(method, index, *args[:arity])
    indexed = array_type.IndexUpdate(args[0], index)
    return getattr(indexed, method)(*args[1:arity], wrap_negative_indices=False)


def _as_written(method: str, key: Sequence[Any], numbers: Sequence[int], op: Op) -> Jaxpr:
    arity = 1 + (method != "get")

    def indexed(*args: Value) -> list[Value]:
        index = _filled(key, [*args[arity : -len(numbers)], *numbers])
        return [_apply(method, index, *args[:arity])]

    return tracing.to_jaxpr(indexed, op.ins)


def record(method: str, index: Any, x: Value, *values: Value) -> Value | None:
    """The result of reading or updating `x[index]`, or None to leave that to JAX."""
    trace, items = _state.trace, index if type(index) is tuple else (index,)
    if type(trace) is not LazyTrace or not (parsed := _parsed(items, x.shape)):
        return None
    if values and not (type(values[0]) in _VALUES or _is_array(values[0], "biuf")):
        return None
    key, arrays, numbers = parsed
    # On several devices, an index that is an operand may give another sharding.
    if (numbers or arrays) and any(map(_is_spread, (x, *arrays))):
        return None
    args, shown = (x, *values, *arrays, *numbers), None
    op = _interning.memoized((method, key), functools.partial(_with_operands, method, key), args)
    if op and numbers:
        written = [item for item in items if type(item) in _INTEGERS]
        exact = functools.partial(_as_written, method, key, written, op)
        shown = Shown(tracing.source.context, exact, True)
    results = op and trace.record(op, args, shown)
    return results[0] if results else None


def getitem(x: LazyArray, index: Any) -> Value:
    result = record("get", index, x)
    return _apply("get", index, x) if result is None else result


def _update(method: str) -> Function:
    def update(self: Any, values: Value, *args: Any, **options: Any) -> Value:
        result = None if args or options else record(method, self.index, self.array, values)
        if result is None:
            return getattr(array_type.IndexUpdate, method)(self, values, *args, **options)
        return result

    return update


class _Update(array_type.IndexUpdate):
    __slots__ = ()
    set, add, multiply, min, max = map(_update, ("set", "add", "multiply", "min", "max"))


class At(array_type.At):
    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return _Update(self.array, index)
