"""Recording what NumPy computes from the arguments of a debugged function.

In `h = x @ w`, with two NumPy arrays, JAX sees nothing. So the function is given `Followed` arrays.
NumPy still computes every result, and the same operation is recorded on a JAX array, the shadow.
When a result reaches JAX, its shadow takes its place, provided that both hold the same numbers.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import DType, Function, PyTree, Value, array_type, jaxprs, tracing
from ..._source import is_user_file
from ..._values import close, is_inexact
from .._array import force
from .._record import Session
from ._crossings import Crossings

_WRITING = {"fill", "put", "sort", "partition", "copyto", "place", "putmask", "fill_diagonal"}
_READING = {"item", "tolist", "__float__", "__complex__"}
_METHODS = """all any argmax argmin argsort astype clip conj conjugate copy cumprod cumsum diagonal
    dot flatten max mean min prod ravel repeat reshape round squeeze std sum swapaxes take trace
    transpose var fill put sort partition item tolist __float__ __complex__ __getitem__"""
_ARITHMETIC = "add sub mul truediv floordiv mod pow"


class Shadow:
    """The JAX array that stands for a NumPy value, until something else writes to its memory."""

    def __init__(self, follower: Follower, array: Value, writes: list[int], exact: bool) -> None:
        self.follower, self.array = follower, array
        self.writes, self.seen = writes, writes[0]  # The views of one array share the count.
        self.exact = exact  # It is a copy of the value, and was not computed.


class Follower:
    """Follows the NumPy arguments of one call."""

    def __init__(self, session: Session, crossings: Crossings) -> None:
        self._session, self._crossings = session, crossings
        self._shadows = weakref.WeakSet[Shadow]()
        self._by_memory = weakref.WeakValueDictionary[Hashable, Followed]()
        session.shadow_of = self._shadow_of_data
        self.missed: str | None = None  # The first thing that could not be recorded.

    def follow(self, value: Value, array: Value, writes: list[int], exact: bool = False) -> PyTree:
        """`value`, as an object whose operations are recorded on `array`."""
        if isinstance(value, np.ndarray):
            followed = self._by_memory[_memory(value)] = value.view(Followed)
        elif type(value) in SCALARS and (exact or is_inexact(value.dtype)):
            followed = SCALARS[type(value)](value)
        else:  # A computed integer or boolean is often a size or a key, and has no gradient.
            return value
        followed._shadow = self._shadow(array, writes, exact)
        return followed

    def _shadow(self, array: Value, writes: list[int], exact: bool = False) -> Shadow:
        self._shadows.add(shadow := Shadow(self, array, writes, exact))
        self._crossings.share(array)
        return shadow

    def _shadow_of_data(self, data: Value) -> PyTree:
        """JAX drops the class of an array in `jnp.asarray(x, dtype)`, but keeps its memory."""
        if isinstance(data, jax.Array) or not np.ndim(data):
            return None
        array = for_jax(self._by_memory.get(_memory(np.asarray(data))))
        return array if isinstance(array, jax.Array) else None

    def close(self) -> None:
        """From now on, an array that outlives the call is just NumPy's."""
        self._session.shadow_of = lambda data: None
        for shadow in self._shadows:
            shadow.array = None

    def apply(
        self,
        name: str,
        result: Value,
        record: Function | None,
        args: PyTree,
        kwargs: PyTree,
        written: Value,
    ) -> PyTree:
        """Record an operation for which NumPy gave `result`, and wrote to the array `written`."""
        operands = [x for x in jax.tree.leaves((args, kwargs)) if _shadow_of(x)]
        values, tree = jax.tree.flatten(result if written is None else plain(written))
        numeric = any(isinstance(x, np.ndarray | np.inexact) for x in values)
        arrays = self._record(record, args, kwargs, values) if numeric and record else None
        if arrays is None and (numeric or name in _READING):
            self._lose(operands, f"`{name}`" if numeric else None)
        if written is not None:
            if shadow := getattr(written, "_shadow", None):
                shadow.writes[0] += 1
                if arrays:
                    written._shadow = self._shadow(arrays[0], shadow.writes)
            elif arrays:
                self._lose(operands, f"`{name}` into another array")
            return written if result is not None else None
        if arrays is None:
            return result
        followed = []
        for value, array in zip(values, arrays):
            views = (x for x in operands if np.may_share_memory(plain(x), value))
            followed.append(self.follow(value, array, next((x._shadow.writes for x in views), [0])))
        return jax.tree.unflatten(tree, followed)

    def _record(
        self, record: Function, args: PyTree, kwargs: PyTree, values: list[Value]
    ) -> list[Value] | None:
        def shadowed(x: Value) -> PyTree:
            return shadow.array if (shadow := _shadow_of(x)) else plain(x)

        args, kwargs = jax.tree.map(shadowed, (args, kwargs))
        # NumPy computes at once even under `jit`, and multiplies matrices in full precision.
        with tracing.using_trace(self._session.trace), jax.default_matmul_precision("highest"):
            try:
                arrays = jax.tree.leaves(record(*args, **_canonical(kwargs)))
                if [x.shape for x in arrays] != [np.shape(x) for x in values]:
                    return None
                dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in values]
                return [x if x.dtype == d else x.astype(d) for x, d in zip(arrays, dtypes)]
            except Exception:  # NumPy took these arguments, and JAX does not.
                return None

    def _lose(self, operands: list[Value], what: str | None) -> None:
        for x in operands:
            self._crossings.read(x._shadow.array)
        self.missed = self.missed or what

    def drop(self, x: Value, what: str) -> None:
        """Stop following `x`."""
        self._lose([x], what)
        x._shadow.array = None

    def checked(self, x: Value) -> PyTree:
        """The shadow of `x` if it holds the same numbers, and else the NumPy value."""
        shadow, value = x._shadow, plain(x)
        if shadow.array.is_deleted():
            self.drop(x, "an array that was donated")
        elif not _agree(value, force(shadow.array), shadow.exact):
            self.drop(x, "a value for which JAX has other numbers")
        return value if shadow.array is None else shadow.array


def _memory(x: np.ndarray) -> Hashable:
    """What only the views of one argument share, if they hold the same elements."""
    owner = x
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return id(owner), x.ctypes.data, x.shape, x.strides, x.dtype


def _agree(value: Value, array: jax.Array, exact: bool) -> bool:
    if value.shape != array.shape:
        return False
    with np.errstate(all="ignore"), jax.transfer_guard("allow"):
        ours, theirs = np.asarray(array), np.asarray(value).astype(array.dtype)
        if exact or not is_inexact(array.dtype):
            return ours.tobytes() == theirs.tobytes()
        return bool(close(ours, theirs, float(jnp.finfo(array.dtype).eps) ** 0.6).all())


def _canonical(kwargs: dict[str, PyTree]) -> dict[str, PyTree]:
    """JAX warns when it is asked for 64 bits that it does not have."""
    if kwargs.get("dtype") is None:
        return kwargs
    return {**kwargs, "dtype": jax.dtypes.canonicalize_dtype(kwargs["dtype"])}


def _shadow_of(x: Value) -> Shadow | None:
    shadow = x._shadow if type(x) in _PLAIN else None
    if shadow and shadow.array is not None and shadow.seen != shadow.writes[0]:
        shadow.follower.drop(x, "an array that was changed in place")
    return shadow if shadow and shadow.array is not None else None


def plain(x: Value) -> PyTree:
    """The ordinary NumPy value behind a followed one. Anything else is returned as it is."""
    if type(x) is Followed:
        return np.asarray(x)
    return np.asarray(x)[()] if type(x) in _PLAIN else x


def for_jax(x: Value) -> PyTree:
    """What JAX is to compute with in place of `x`."""
    return shadow.follower.checked(x) if (shadow := _shadow_of(x)) else plain(x)


def _all_plain(x: Value) -> PyTree:
    if type(x) in (list, tuple):
        return type(x)(map(_all_plain, x))
    return {k: _all_plain(v) for k, v in x.items()} if type(x) is dict else plain(x)


def _apply(
    name: str,
    compute: Function,
    record: Function | None,
    args: PyTree,
    kwargs: PyTree,
    written: Value = None,
) -> PyTree:
    """What NumPy's `compute` gives. JAX's `record` is the same operation, if there is one."""
    result = compute(*_all_plain(args), **_all_plain(kwargs))
    shadow = next(filter(None, map(_shadow_of, jax.tree.leaves((args, kwargs)))), None)
    if out := jax.tree.leaves(kwargs.get("out")):
        written, record = out[0], record if len(out) == 1 and "where" not in kwargs else None
        kwargs = {k: v for k, v in kwargs.items() if k != "out"}
    inspected = shadow and written is None and not is_inexact(shadow.array.dtype)
    if shadow is None or result is NotImplemented or (inspected and _is_jax_asking()):
        return written if written is not None and result is not None and len(out) < 2 else result
    returned = shadow.follower.apply(name, result, record, args, kwargs, written)
    return result if len(out) > 1 else returned


def _is_jax_asking() -> bool:
    """JAX looks into NumPy arrays that are sizes and masks, which is not part of the program."""
    frame: Any = sys._getframe(3)
    while frame and not is_user_file(file := frame.f_code.co_filename):
        if file.startswith(jaxprs.JAX_DIR):
            return True
        if "numpy" not in frame.f_globals.get("__name__", ""):
            break
        frame = frame.f_back
    return False


def _method(name: str) -> Function:
    def call(x: Value, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return getattr(x, name)(*args, **kwargs)

    def convert(x: Value, dtype: DType, **_: object) -> PyTree:
        return x.astype(jax.dtypes.canonicalize_dtype(dtype))

    record = None if name in _WRITING else convert if name == "astype" else call

    def method(self: Value, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return _apply(name, call, record, (self, *args), kwargs, self if name in _WRITING else None)

    return method


def _attribute(name: str) -> property:
    get = operator.attrgetter(name)

    def assign(self: Value, value: Value) -> None:
        _apply(name, setattr, None, (self, name, value), {}, self)

    return property(lambda self: _apply(name, get, get, (self,), {}), assign)


def _ufunc(_: Any, ufunc: np.ufunc, method: str, *args: PyTree, **kwargs: PyTree) -> PyTree:
    record = getattr(jnp, ufunc.__name__, None)
    record = record if method == "__call__" else getattr(record, method, None)
    if method == "at":
        return _apply(f"{ufunc.__name__}.at", ufunc.at, None, args, kwargs, args[0])
    return _apply(ufunc.__name__, getattr(ufunc, method), record, args, kwargs)


def _function(_: Any, function: Any, types: Any, args: PyTree, kwargs: PyTree) -> PyTree:
    name, module = function.__name__, function.__module__.partition(".")[2]
    if name in _WRITING and name not in ("sort", "partition") and args:
        return _apply(name, function, None, args, kwargs, args[0])
    record = getattr(getattr(jnp, module, None) if module else jnp, name, None)
    # An array of another class, or one in a container, would bring the call back here.
    compute = getattr(function, "_implementation", function)
    return _apply(name, compute, None if name.startswith("save") else record, args, kwargs)


def _as_jax(x: Value) -> jax.Array:
    return jnp.asarray(for_jax(x))


_SHARED = {
    "_shadow": None,
    "__array_ufunc__": _ufunc,
    "__array_function__": _function,
    "__jax_array__": _as_jax,
    "__repr__": lambda self: repr(plain(self)),
    "__str__": lambda self: str(plain(self)),
    "__format__": lambda self, spec: format(plain(self), spec),
    "__reduce_ex__": lambda self, protocol: plain(self).__reduce_ex__(protocol),
}


class Followed(np.ndarray):
    """A view of a NumPy array, whose operations are also recorded."""

    _shadow: Shadow | None

    def __setitem__(self, index: PyTree, value: Value) -> None:
        def record(x: Value, index: PyTree, value: Value) -> PyTree:
            return x.at[index].set(jnp.asarray(value, x.dtype))

        _apply("[...] =", operator.setitem, record, (self, index, value), {}, self)

    def __iter__(self) -> PyTree:
        return map(self.__getitem__, range(len(self)))

    def __array_wrap__(
        self, array: Value, context: Any = None, return_scalar: bool = False
    ) -> PyTree:
        return array[()] if return_scalar else plain(array)


def _arithmetic(name: str, reflected: bool) -> Function:
    fn = getattr(operator, name)

    def method(*args: PyTree) -> PyTree:
        if any(isinstance(x, jax.Array) for x in args):
            return NotImplemented
        return _apply(name, fn, fn, args[::-1] if reflected else args, {})

    return method


def _scalar_class(base: type) -> type:
    """NumPy gives a scalar for `x.sum()`, and its arithmetic passes by `__array_ufunc__`."""
    methods = {name: _method(name) for name in ("astype", "item", "__float__")}
    for name in _ARITHMETIC.split():
        methods |= {f"__{r}{name}__": _arithmetic(name, bool(r)) for r in ("", "r")}
    methods |= {f"__{name}__": _arithmetic(name, False) for name in ("neg", "abs")}
    return type(base.__name__, (base,), {**_SHARED, **methods})


for _name, _value in {
    **_SHARED,
    **{name: _method(name) for name in _METHODS.split()},
    **{name: _attribute(name) for name in ("T", "mT", "real", "imag")},
}.items():
    setattr(Followed, _name, _value)

SCALARS = {base: _scalar_class(base) for base in (np.dtype(code).type for code in "efdbhilBHIL")}
_PLAIN = {Followed, *SCALARS.values()}


def register() -> None:
    """Have JAX take the shadow wherever it is given a followed value."""
    for cls in _PLAIN:
        array_type.register_conversion(cls, for_jax)
