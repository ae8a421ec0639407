"""Finding and counting NaN and inf. An accelerator's arrays are counted on the accelerator."""

from __future__ import annotations

import cmath
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compat import Value
from ._dtypes import is_inexact
from ._transfer import by_devices, is_spread, on_accelerator, pieces, reading


class BadCount(NamedTuple):
    """How many elements are NaN, and how many are NaN or infinite. It is false when none is."""

    nan: int = 0
    bad: int = 0

    @property
    def inf(self) -> int:
        return self.bad - self.nan

    def __bool__(self) -> bool:
        return self.bad > 0


_NONE = BadCount()


def any_bad(array: Value) -> jax.Array:
    """Whether an array holds NaN or inf, as a scalar on its device. It can be traced."""
    return ~jnp.isfinite(array).all()


def has_inf_or_nan(tensor: object, value: Value) -> bool:
    """The built-in filter. It is false for values that are not numbers."""
    if isinstance(value, float | complex):
        return not cmath.isfinite(value)
    if not is_inexact(getattr(value, "dtype", None)):
        return False
    if is_spread(value):
        return any(has_inf_or_nan(tensor, piece.data) for piece in pieces(value))
    if on_accelerator(value):
        with reading():
            return bool(any_bad(value))
    return not np.isfinite(np.asarray(value)).all()


def count_bad(value: Value) -> BadCount:
    """The NaN and inf in the shards that this process holds. What is not a number has none."""
    if isinstance(value, jax.Ref) or not has_inf_or_nan(None, value):
        return _NONE
    with reading():
        counts = [
            _count_on_device([shard])[0] if on_accelerator(shard) else _count(np.asarray(shard), np)
            for shard in (piece.data for piece in pieces(value))
        ]
        return BadCount(*np.sum([np.asarray(count) for count in counts], axis=0).tolist())


def checksums(arrays: Sequence[Value]) -> jax.Array:
    """For each array, a number that is finite unless an element is bad or their sum overflows.

    It can be traced, so that a program tests its own results at the cost of one sum each.
    """
    # The barrier keeps the sums from changing how XLA fuses what made the arrays.
    arrays = [
        jax.lax.optimization_barrier(jnp.asarray(x))
        if is_inexact(jax.typeof(x).dtype)
        else np.float32(0)
        for x in arrays
    ]
    wide = [x.astype(jnp.float32) if x.dtype.itemsize < 4 else x for x in arrays]
    return jnp.array([jnp.abs(x.sum()).astype(jnp.float32) for x in wide])


class Checksums(NamedTuple):
    """The `checksums` of some values, which may still be computing."""

    groups: Sequence[tuple[Sequence[int], Value]]  # Some of the values' positions, and theirs.
    bad_on_host: Sequence[int] = ()  # The positions of NumPy's or Python's bad values.

    @classmethod
    def launch(cls, values: Sequence[Value]) -> Checksums:
        """It runs one program for each set of devices, and does not wait."""
        floats = {
            i: x for i, x in enumerate(values) if isinstance(x, jax.Array) and is_inexact(x.dtype)
        }
        with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
            each = by_devices(lambda arrays: [_checksums(arrays)] * len(arrays), [*floats.values()])
        groups: dict[int, tuple[list[int], jax.Array]] = {}
        for i, sums in zip(floats, each):
            groups.setdefault(id(sums), ([], sums))[0].append(i)
        on_host = [i for i, x in enumerate(values) if not isinstance(x, jax.Array) and count_bad(x)]
        return cls(list(groups.values()), on_host)

    def is_ready(self) -> bool:
        return bool(self.bad_on_host) or all(sums.is_ready() for _, sums in self.groups)

    def suspects(self) -> list[int]:
        """The positions of the values that are bad, or whose sums overflow. It waits for them."""
        found = list(self.bad_on_host)
        with jax.transfer_guard_device_to_host("allow"):
            for positions, sums in self.groups:
                found += itertools.compress(positions, ~np.isfinite(np.asarray(sums)))
        return sorted(found)


def count_bad_of_each(
    values: Sequence[Value], suspects: Sequence[int] | None = None
) -> list[BadCount]:
    """The counts of many values. Only the `suspects` of their `Checksums` are read.

    The counts are of whole arrays, so when one spans processes, every process must ask.
    """
    with reading(), jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        suspects = Checksums.launch(values).suspects() if suspects is None else suspects
        arrays = {i: values[i] for i in suspects if isinstance(values[i], jax.Array)}
        counts = {i: count_bad(values[i]) for i in suspects if i not in arrays}
        rows = by_devices(lambda xs: np.asarray(_count_on_device(xs)).tolist(), [*arrays.values()])
    counts.update(zip(arrays, map(BadCount._make, rows)))
    return [counts.get(i, _NONE) for i in range(len(values))]


def _count(array: Value, xp: ModuleType) -> list[Value]:
    """The fields of a `BadCount`, by NumPy or by `jax.numpy`."""
    return [xp.isnan(array).sum(), (~xp.isfinite(array)).sum()]


@jax.jit
def _count_on_device(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([_count(x, jnp) for x in arrays])


_checksums = jax.jit(checksums)
