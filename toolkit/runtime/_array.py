"""The array that lazy mode hands out."""

from __future__ import annotations

import operator
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from .._compat import Aval, Function, Value, array_type, config, jaxprs, tracing
from .._source import is_only_looking
from ..errors import ExecutionError
from ._segment import SHIFT, Address, Segment
from ._state import RUNTIME

T = TypeVar("T")

_READS = """__array__ __bool__ __int__ __float__ __complex__ __str__ __repr__ __format__ __dlpack__
    __dlpack_device__ item tolist tobytes addressable_data unsafe_buffer_pointer"""
_KEY_ATTRIBUTES = "_impl", "_base_array", "_consumed"
_NUMBERS_OUT = "__array__ __float__ __complex__ __dlpack__ item tolist tobytes addressable_data"
_VALUE_OUT = f"{_NUMBERS_OUT} __bool__ __int__"
_ROWS_AT_ONCE = 100
_Array: Any = jax.Array


class LazyArray(_Array):
    """A `jax.Array` that may not have been computed yet, and that knows how it was made."""

    __slots__ = ("_real", "_segment", "_slot", "aval")
    if not _Array.__weakrefoffset__:
        __slots__ += ("__weakref__",)  # type: ignore[assignment]
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    aval: Aval
    _segment: Segment
    _slot: int
    _real: Any  # None until its segment has been launched.

    @property
    def _made(self) -> int | None:
        """Its address in the step log. A real array that a jitted call gave has one too."""
        return self._segment.base + self._slot if self._segment.base else None

    shape = property(operator.attrgetter("aval.shape"))
    dtype = property(operator.attrgetter("aval.dtype"))
    ndim = property(operator.attrgetter("aval.ndim"))
    size = property(operator.attrgetter("aval.size"))
    weak_type = property(operator.attrgetter("aval.weak_type"))

    def __getattr__(self, name: str) -> Any:
        if name in _KEY_ATTRIBUTES:
            known = jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key)
        else:  # JAX asks every argument of a `jit` call for its format, and can do without.
            known = hasattr(tracing.RealArray, name) and (name != "format" or self._has_value())
        if not known or (name.startswith("__") and name != "__cuda_array_interface__"):
            raise AttributeError(f"'ArrayImpl' object has no attribute {name!r}")
        return getattr(force(self), name)

    def _has_value(self) -> bool:
        return self._real is not None or not array_type.is_probing()

    @property
    def sharding(self) -> Any:
        if self._real is None:  # `zeros_like`, `eval_shape` and `device_put` all ask.
            segment = self._segment
            place = segment.places.get(self._slot) or config.default_device(segment.settings)
            if not isinstance(place, tuple):
                return tracing.OneDevice(place)
        return force(self).sharding

    @property
    def committed(self) -> bool:
        return self._slot in self._segment.places if self._real is None else self._real.committed

    _committed = committed

    @property
    def device(self) -> Any:
        sharding = self.sharding
        single = isinstance(sharding, tracing.OneDevice)
        return next(iter(sharding.device_set)) if single else sharding

    is_fully_addressable = property(operator.attrgetter("sharding.is_fully_addressable"))
    is_fully_replicated = property(operator.attrgetter("sharding.is_fully_replicated"))
    addressable_shards = property(lambda self: materialize(self).addressable_shards)
    global_shards = property(lambda self: materialize(self).global_shards)

    def devices(self) -> set[Any]:
        return set(self.sharding.device_set)

    def is_ready(self) -> bool:
        if self._real is None:
            return self._slot in self._segment.errors
        return self._real.is_ready()

    def is_deleted(self) -> bool:
        return self._real is not None and self._real.is_deleted()

    def delete(self) -> None:
        force(self).delete()

    def block_until_ready(self) -> LazyArray:
        wait_for([force(self)])
        return self

    def copy_to_host_async(self) -> None:
        force(self).copy_to_host_async()

    def __len__(self) -> int:
        return self.aval._len(self)

    def __iter__(self) -> Iterator[Any]:
        if tracing.state.trace is tracing.eval_trace:
            return iter(force(self))
        if not self.ndim or len(self) <= _ROWS_AT_ONCE:
            return iter(self.aval._iter(self))
        chunks = (  # They are alike, so one program serves them all.
            jax.lax.dynamic_slice_in_dim(self, start, min(_ROWS_AT_ONCE, len(self) - start))
            for start in range(0, len(self), _ROWS_AT_ONCE)
        )
        return (row for chunk in chunks for row in chunk)

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])

    def __index__(self) -> int:
        tracing.check_integer_conversion(self)  # `jnp.power` tries this on every exponent.
        return operator.index(_used(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((materialize(self),), 0)  # It loads as the real array.

    def __buffer__(self, flags: int) -> memoryview:  # Python 3.12 and later.
        for notify in RUNTIME.on_read:
            notify(self)
        return memoryview(_used(self))


LazyArray.__qualname__ = "LazyArray[jax.Array]"  # Some loggers look for "jax" in a type's name.
ARRAY_CLASSES = frozenset({LazyArray, tracing.RealArray})  # Quicker to test than `jax.Array`.


def lazy_array(aval: Aval, segment: Segment, slot: int, real: Value = None) -> LazyArray:
    x = LazyArray()
    x.aval = aval
    x._segment = segment
    x._slot = slot
    x._real = real
    return x


def address(x: Value) -> Address:
    """A way to refer to an array without keeping it alive."""
    return link_to(x) or id(x)


def link_to(x: Value) -> Address | None:
    """The address of an array that lazy mode made, and None for any other."""
    if type(x) is LazyArray:
        return x._segment.address(x._slot)
    if RUNTIME.untagged.latest:
        RUNTIME.untagged.flush()
    return getattr(x, "_made", None)


def has_history(x: Value) -> bool:
    """Whether lazy mode made `x`, which may be a real array."""
    return isinstance(x, jax.Array) and link_to(x) is not None


def force(x: Value) -> Any:
    """The real array behind a lazy one. Anything else is returned as it is."""
    if type(x) is not LazyArray:
        return x
    if x._real is None:
        launch(x)
    return x._real


def force_all(values: Sequence[Value]) -> list[Value]:
    return [
        x if type(x) is not LazyArray else force(x) if x._real is None else x._real for x in values
    ]


def materialize(tree: T) -> T:
    """The same tree, holding ordinary `jax.Array`s. Pending work is launched."""
    for notify in RUNTIME.on_read:  # `jax.device_get` comes this way.
        for x in filter(is_lazy, jax.tree.leaves(tree)):
            notify(x)
    return jax.tree.map(_with_history, tree)


def _with_history(x: Value) -> Value:
    real = force(x)
    if real is not x and x._segment.pending:  # It was computed at once, and has no address yet.
        launch(x)
    if real is not x and x._segment.base and not hasattr(real, "_made"):
        real._made = x._made
    return real


def is_lazy(x: Value) -> bool:
    """Whether `x` is an array that lazy mode made."""
    return type(x) is LazyArray


def when_launched(x: LazyArray, callback: Callable[[Any], None]) -> None:
    """Call back with the real array as soon as there is one. It forces nothing."""
    with RUNTIME.lock:
        if x._real is not None:
            callback(x._real)
        elif pending := x._segment.pending:
            pending.waiting.append((x, callback))


def launch(x: LazyArray) -> None:
    """Launch `x` or raise its error, and wait for `when_launched`'s callbacks on any thread."""
    with RUNTIME.lock:
        if x._segment.pending:
            x._segment.session.read()
    raise_failure(x)


def launch_overdue(x: LazyArray) -> None:
    """Launch `x` from a background thread. Unlike a read, this leaves a gradient whole."""
    if not tracing.is_distributed():  # Each process has its own clock, but all must cut alike.
        with RUNTIME.lock:
            if x._segment.pending:
                x._segment.session.launch_overdue()


def raise_failure(x: LazyArray) -> None:
    """Raise the error of an operation that `x` needs, if one has failed. It waits for no lock."""
    if failure := x._segment.errors.get(x._slot):
        raise ExecutionError(failure[0]) from failure[1]


def wait_for(arrays: list[Value]) -> None:
    start = time.perf_counter()
    for array in arrays:
        array.block_until_ready()
    RUNTIME.totals.running_seconds += time.perf_counter() - start


def note_use(x: Value) -> None:
    """Note that Python has the value of `x`, so that what it does next may depend on that."""
    made = link_to(x)
    if (made or RUNTIME.on_use) and not is_only_looking(sys._getframe(3)):
        for notify in RUNTIME.on_use:
            notify(x)
        if made:
            note_read(made)


def note_read(made: Address) -> None:
    """Tell the step log that the value of a result has left the record."""
    session = RUNTIME.thread.session
    if session and (segment := session.pending_segment):
        segment.reads.append((segment.size, made))
    else:
        RUNTIME.log.note_read(RUNTIME.log.end << SHIFT, made)


def _used(x: LazyArray) -> Any:
    value = force(x)
    note_use(x)
    return value


def _read(name: str) -> Function:
    listeners = RUNTIME.on_read if name in _NUMBERS_OUT.split() else ()
    value_of = _used if name in _VALUE_OUT.split() else force

    def method(self: LazyArray, *args: Any, **kwargs: Any) -> Any:
        for notify in listeners:
            notify(self)
        value = value_of(self)
        if type(value) is tracing.RealArray:
            return getattr(value, name)(*args, **kwargs)
        with jaxprs.eagerly():  # An array of keys computes in order to be read.
            return getattr(value, name)(*args, **kwargs)

    method.__name__ = name
    return method


def register() -> None:
    """Teach JAX the type. It happens once, and changes nothing for other types."""
    array_type.register_array(LazyArray, force, RUNTIME.on_read)
    for name in _READS.split():
        setattr(LazyArray, name, _read(name))
