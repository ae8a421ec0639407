"""Keeping hold of logged values, without waiting for them and without cutting a lazy segment."""

from __future__ import annotations

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .. import runtime
from .._compat import PyTree, Value, jaxprs
from .._compat.tracing import RealArray
from .._source import leaf_names
from .._values import is_key
from ..errors import ArgumentTypeError, UsageError

PLAIN = (int, float, bool, type(None))
_REAL_NUMBERS = (float, int, np.floating, np.integer)
_READ_AT_ONCE = 1024  # Elements. Reading so few costs less than copying them on the device.

Array = jax.Array | np.ndarray
Step = ArrayLike | None  # As the user gives it.
HostStep = int | np.ndarray | None  # Once it has been read.
Reduce = Callable[[jax.Array], tuple[Value, ...] | None]  # Such as to a histogram's counts.

_copy = jax.jit(jnp.copy)


def as_array(value: object, what: str) -> Array:
    """`value` as an array of numbers. One of JAX's is left where it is."""
    if isinstance(value, jax.Array):
        return jax.random.key_data(value) if is_key(value) else value
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        return jnp.stack([jnp.asarray(x) for x in value])
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"{what} is not an array: {error}") from None
    if array.dtype != bool and not jax.dtypes.issubdtype(array.dtype, np.number):
        raise ArgumentTypeError(f"{what} must hold numbers, but is {value!r:.60}.")
    return array


def number_at_hand(value: Value) -> float | None:
    """A real number that can be read with no waiting, or None."""
    if isinstance(value, _REAL_NUMBERS):
        return float(value)
    if type(value) is not RealArray or value.shape or value.dtype.kind == "c":
        return None
    return float(np.asarray(value)) if value.is_fully_addressable and value.is_ready() else None


def tagged_leaves(tag: str, tree: PyTree) -> dict[str, Array]:
    """The arrays of a pytree, each under its own path. A list of numbers is one array."""
    if isinstance(tree, jax.Array | np.ndarray) or (
        isinstance(tree, list | tuple) and tree and all(map(np.isscalar, tree))
    ):
        return {tag: as_array(tree, repr(tag))}
    if tree is None:
        raise ArgumentTypeError(f"{tag!r} must hold numbers, but is None.")
    found: dict[str, Array] = {}
    for name, leaf in zip(leaf_names(tag, tree), jax.tree.leaves(tree)):
        if leaf is not tree and callable(leaf):  # Equinox keeps activation functions as leaves.
            continue
        while name in found:  # As for {"a/b": x, "a": {"b": y}}.
            name += "_"
        found[name] = as_array(leaf, repr(name))
    return found


class Held:
    """A private copy of an array, or of what `reduce` makes of it.

    It is private because the user may change a NumPy array, or donate one of JAX's, at once.
    """

    __slots__ = ("_lazy", "_reduce", "_since", "_value")

    def __init__(self, array: Value, reduce: Reduce | None = None) -> None:
        self._lazy: Value = None
        self._reduce = reduce
        self._value: Array | tuple[Value, ...] = ()
        if runtime.is_lazy(array):
            self._lazy, self._since = array, time.monotonic()
            runtime.when_launched(array, self._take)
        else:
            self._take(array)

    def _take(self, array: Value) -> None:
        small = array.size <= _READ_AT_ONCE
        if isinstance(array, np.ndarray) or (
            small and array.is_fully_addressable and array.is_ready()
        ):
            self._value = np.array(array)
        else:
            with jaxprs.eagerly():
                self._value = _on_device(array, self._reduce)
        self._lazy = None

    def is_ready(self) -> bool:
        """Whether `read` would not wait. It raises if the value will never come."""
        if (lazy := self._lazy) is not None:
            runtime.raise_failure(lazy)
            return False
        return all(x.is_ready() for x in self._on_device())

    def launch_if_older(self, moment: float) -> None:
        """Have lazy mode compute the value, if it was logged before this `time.monotonic()`."""
        if (lazy := self._lazy) is not None and self._since < moment:
            runtime.launch_overdue(lazy)

    def wait(self) -> None:
        if (lazy := self._lazy) is not None:
            runtime.launch(lazy)  # That calls `_take`.
        for array in self._on_device():
            array.block_until_ready()

    def read(self) -> Array | tuple[Value, ...]:
        value = self._value
        return jax.device_get(value) if isinstance(value, tuple) else np.asarray(value)

    def _on_device(self) -> list[Value]:
        arrays = self._value if isinstance(self._value, tuple) else (self._value,)
        return [array for array in arrays if not isinstance(array, np.ndarray)]


def _on_device(array: Value, reduce: Reduce | None) -> Array | tuple[Value, ...]:
    if array.is_fully_replicated and len(array.sharding.device_set) > 1:
        array = array.addressable_data(0)  # Then other processes need not take part.
    if reduce and (reduced := reduce(array)) is not None:
        return reduced
    if array.is_fully_addressable:
        return _copy(array)
    everywhere = jax.NamedSharding(array.sharding.mesh, jax.sharding.PartitionSpec())
    return jax.device_put(array, everywhere).addressable_data(0)
