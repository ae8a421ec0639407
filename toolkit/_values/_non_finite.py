"""Finding and counting NaN and inf. An accelerator's arrays are counted on the accelerator."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Sequence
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


def launch_checksums(values: Sequence[Value]) -> list[jax.Array]:
    """The `checksums` of the floats that are on devices, in an array for each set of devices."""
    floats = [x for x in values if isinstance(x, jax.Array) and is_inexact(x.dtype)]
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        sums = by_devices(lambda arrays: [_checksums(arrays)] * len(arrays), floats)
    return list({id(x): x for x in sums}.values())


def count_bad_of_each(values: Sequence[Value]) -> list[BadCount]:
    """The counts of many values, in at most two programs for each set of devices.

    The counts are of whole arrays, so when one spans processes, every process must ask.
    """

    def run(program: Callable[[list[jax.Array]], jax.Array], at: list[int]) -> list[np.ndarray]:
        return by_devices(lambda arrays: np.asarray(program(arrays)), [values[i] for i in at])

    counts = [_NONE if isinstance(x, jax.Array) else count_bad(x) for x in values]
    floats = [i for i, x in enumerate(values) if isinstance(x, jax.Array) and is_inexact(x.dtype)]
    with reading(), jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        finite = np.isfinite(np.array(run(_checksums, floats)))
        suspects = [floats[i] for i in np.flatnonzero(~finite)]
        for i, count in zip(suspects, run(_count_on_device, suspects)):
            counts[i] = BadCount(*count.tolist())
    return counts


def _count(array: Value, xp: ModuleType) -> list[Value]:
    """The fields of a `BadCount`, by NumPy or by `jax.numpy`."""
    return [xp.isnan(array).sum(), (~xp.isfinite(array)).sum()]


@jax.jit
def _count_on_device(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([_count(x, jnp) for x in arrays])


_checksums = jax.jit(checksums)
