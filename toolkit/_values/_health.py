"""The statistics that are shown for an array: its kinds of elements, its range and its mean."""

from __future__ import annotations

import dataclasses
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compat import Value
from ._dtypes import as_real, is_numeric
from ._transfer import on_accelerator, pieces, reading

KINDS = ("NaN", "-inf", "negative", "zero", "positive", "+inf")

_BLOCK = 1 << 20  # Elements widened to 64 bits at a time.
_LARGE = 1 << 22  # Elements that take about as long to go through on the host as a compile does.
_DEVICE_FLOATS = {np.dtype(kind) for kind in (jnp.bfloat16, np.float16, np.float32)}


@dataclasses.dataclass(frozen=True)
class Health:
    """Counts of each kind of element, and statistics of the finite ones, or None with none."""

    nan: int = 0
    neg_inf: int = 0
    negative: int = 0
    zero: int = 0
    positive: int = 0
    pos_inf: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None

    @property
    def counts(self) -> tuple[int, ...]:
        """In the order of `KINDS`."""
        return self.nan, self.neg_inf, self.negative, self.zero, self.positive, self.pos_inf

    @property
    def bad(self) -> int:
        return self.nan + self.neg_inf + self.pos_inf

    def __str__(self) -> str:
        return ", ".join(f"{n:,} {kind}" for kind, n in zip(KINDS, self.counts) if n) or "empty"


def health(value: Value) -> Health | None:
    """The health of an array, or None if it is not of numbers. See `as_real` for complex ones.

    A large array of floats on an accelerator stays there, and is summed in 32 bits.
    """
    if not is_numeric(getattr(value, "dtype", None)):
        return None
    with reading(), jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        tallied = [pair for piece in pieces(value) for pair in _tallied(piece.data)]
        counts = sum((tally.counts for _, tally in tallied), np.zeros(len(KINDS), np.int64))
        if not (finite := counts[2:5].sum()):
            return Health(*counts.tolist())
        low, high = min(float(x.low) for _, x in tallied), max(float(x.high) for _, x in tallied)
        # A power of two that keeps sums and squares from overflowing. Its inverse must be normal.
        bound = np.finfo(np.float64 if value.dtype.itemsize >= 8 else np.float32).maxexp - 28
        scale = 2.0 ** np.clip(np.frexp(max(-low, high))[1] - 1, -bound, bound).item()
        center = float(sum(_sums(x, scale, 0.0)[0] for x, _ in tallied) / finite)
        rest, squares = np.sum([_sums(x, scale, center) for x, _ in tallied], axis=0) / finite
    std = np.sqrt(max(squares - rest**2, 0)) * scale
    statistics = low, high, np.clip(center * scale, low, high), std
    return Health(*counts.tolist(), *map(float, statistics))  # type: ignore[arg-type]


class _Tally(NamedTuple):
    counts: Value  # In the order of `KINDS`.
    low: Value  # Of the finite elements.
    high: Value


def _tallied(array: Value) -> list[tuple[Value, _Tally]]:
    """The blocks in which an array is gone through: itself on its device, or parts on the host."""
    is_large = on_accelerator(array) and _LARGE <= array.size < 2**31
    if is_large and array.dtype in _DEVICE_FLOATS:
        tally, has_subnormal = jax.device_get(_tally_on_device(array))
        if not has_subnormal:
            return [(array, tally)]
    flat = np.asarray(array).reshape(-1)
    blocks = (flat[i : i + _BLOCK] for i in range(0, flat.size, _BLOCK))
    return [(block, _tally(as_real(block), np)) for block in blocks]


def _tally(x: Value, xp: ModuleType) -> _Tally:
    ok = xp.isfinite(x)
    kinds = xp.isnan(x), x == -np.inf, ok & (x < 0), x == 0, ok & (x > 0), x == np.inf
    low, high = xp.where(ok, x, np.inf).min(), xp.where(ok, x, -np.inf).max()
    return _Tally(xp.stack([xp.count_nonzero(kind) for kind in kinds]), low, high)


@jax.jit
def _tally_on_device(x: jax.Array) -> tuple[_Tally, jax.Array]:
    """It also says whether some element is subnormal in 32 bits, which a device may take for 0."""
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    sizes = jax.lax.bitcast_convert_type(x, unsigned) << 1  # The sign is shifted out.
    least = np.array(np.finfo(np.float32).tiny, x.dtype).view(unsigned) << 1
    return _tally(x.astype(np.float32), jnp), jnp.any((sizes > 0) & (sizes < least))


def _sums(block: Value, scale: float, center: float) -> np.ndarray:
    """Over the finite elements, the sums of `x / scale - center` and of its square."""
    if isinstance(block, np.ndarray):
        return _sums_by(as_real(block), scale, center, np)
    return np.asarray(_sums_on_device(block, scale, center), np.float64)


def _sums_by(x: Value, scale: Value, center: Value, xp: ModuleType) -> Value:
    off = xp.where(xp.isfinite(x), x / scale - center, 0)
    return xp.stack([off.sum(), (off * off).sum()])


@jax.jit
def _sums_on_device(x: jax.Array, scale: float, center: float) -> jax.Array:
    return _sums_by(x.astype(np.float32), scale, center, jnp)
