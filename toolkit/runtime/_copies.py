"""Copies of arrays that are about to be donated.

Most of the cost of a small copy is making and freeing its array, so those share one for each dtype.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compat import Aval, Value, jaxprs, tracing
from .._values import by_devices
from ._executable import Executable
from ._metrics import Totals

_SMALL = 1 << 18  # Elements.
_MOST_JOINED = 1 << 26  # Elements in one array.


@functools.lru_cache(maxsize=64)
def _layout(avals: tuple[Aval, ...]) -> list[tuple[int, slice | None]]:
    """For each type, the array that holds its copy and, if it is shared, the part of it."""
    places: list[tuple[int, slice | None]] = []
    sizes, filling = list[int](), dict[Any, int]()
    for aval in avals:
        plain = tracing.is_array_type(aval) and getattr(aval.dtype, "kind", "V") in "fiu"
        if not (plain and aval.size <= _SMALL and aval.sharding.mesh.empty):
            places.append((len(sizes), None))
            sizes.append(0)
            continue
        if aval.dtype not in filling or sizes[filling[aval.dtype]] > _MOST_JOINED:
            filling[aval.dtype] = len(sizes)
            sizes.append(0)
        at = filling[aval.dtype]
        places.append((at, slice(sizes[at], sizes[at] + aval.size)))
        sizes[at] += aval.size
    return places


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Copies:
    """Copies of arrays on one set of devices. A jitted function can make and return them."""

    holders: list[Any]
    avals: tuple[Aval, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, *arrays: Value) -> Copies:
        avals = tuple(map(jaxprs.typeof, arrays))
        holders: dict[int, Any] = {}
        for x, (at, part) in zip(arrays, _layout(avals)):
            if part:
                holders.setdefault(at, []).append(x.ravel())
            else:
                holders[at] = x.copy()
        # With one element more, a holder cannot take over the memory of what it copies.
        return cls(
            [
                jnp.concatenate([*x, np.zeros(1, x[0].dtype)]) if type(x) is list else x
                for x in holders.values()
            ],
            avals,
        )

    @functools.cached_property
    def arrays(self) -> list[Value]:
        with jaxprs.eagerly():
            return _separated(self)


@jax.jit
def _separated(copies: Copies) -> list[Value]:
    return [
        jaxprs.with_weak_type(copies.holders[at][part].reshape(aval.shape), aval)
        if part
        else copies.holders[at]
        for aval, (at, part) in zip(copies.avals, _layout(copies.avals))
    ]


class Part:
    """A copy that shares its array. NumPy can read it in place."""

    __slots__ = ("__weakref__", "_copies", "_index")
    is_fully_addressable = True

    def __init__(self, copies: Copies, index: int) -> None:
        self._copies, self._index = copies, index

    @property
    def aval(self) -> Any:
        return self._copies.avals[self._index]

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    def is_ready(self) -> bool:
        return self._copies.holders[0].is_ready()

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        at, part = _layout(self._copies.avals)[self._index]
        return np.asarray(self._copies.holders[at])[part]


def whole(copy: Value) -> Any:
    """The array that a `Part` stands for. Anything else is returned as it is."""
    return copy._copies.arrays[copy._index] if type(copy) is Part else copy


@functools.lru_cache(maxsize=64)
def _copier(types: tuple[Any, ...], totals: Totals) -> Executable:
    return Executable(Copies.of, totals, placed=True)


def _copy(totals: Totals, arrays: list[Value]) -> list[Value]:
    copies = _copier(tuple([x.aval for x in arrays]), totals)(*arrays)
    places = enumerate(_layout(copies.avals))
    return [Part(copies, i) if part else copies.holders[at] for i, (at, part) in places]


def copies_of(arrays: Sequence[Value], totals: Totals) -> dict[int, Any]:
    """Copies in new memory, by the `id` of their originals. `whole` gives each as an array."""
    arrays = [x for x in arrays if not x.is_deleted()]
    with tracing.using_trace(tracing.eval_trace):
        return dict(zip(map(id, arrays), by_devices(functools.partial(_copy, totals), arrays)))
