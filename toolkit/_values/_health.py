"""What kinds of numbers a value holds."""

from __future__ import annotations

import cmath
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ._transfer import is_spread, on_accelerator, pieces, reading, take

KINDS = ("NaN", "-inf", "negative", "zero", "positive", "+inf")

_BLOCK = 1 << 20  # Elements widened to 64 bits at a time.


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


@functools.cache
def is_inexact(dtype: Any) -> bool:
    """Whether values of this dtype can be NaN or infinite."""
    return dtype is not None and jnp.issubdtype(dtype, np.inexact)


@functools.cache
def is_numeric(dtype: Any) -> bool:
    """Whether this is a dtype of numbers or booleans, and not of PRNG keys or the like."""
    return dtype is not None and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def to_numpy(value: Any) -> np.ndarray:
    """A value on the host. PRNG keys become their words, along one more axis."""
    return take(value)


def as_real(array: np.ndarray) -> np.ndarray:
    """As 64-bit floats. A complex number becomes its magnitude, or NaN if either part is."""
    with np.errstate(all="ignore"):
        if np.iscomplexobj(array):
            return np.where(np.isnan(array), np.nan, np.abs(array.astype(np.complex128)))
        return array.astype(np.float64)


def health(value: Any) -> Health | None:
    """The health of an array, or None if it is not of numbers. See `as_real` for complex ones."""
    if not is_numeric(getattr(value, "dtype", None)):
        return None
    with reading():
        flats = [np.asarray(piece.data).reshape(-1) for piece in pieces(value)]
    blocks = [flat[i : i + _BLOCK] for flat in flats for i in range(0, flat.size, _BLOCK)]
    counts, low, high = np.zeros(len(KINDS), np.int64), np.inf, -np.inf
    for x in map(as_real, blocks):
        ok = x[np.isfinite(x)]
        kinds = np.isnan(x), x == -np.inf, ok < 0, ok == 0, ok > 0, x == np.inf
        counts += list(map(np.count_nonzero, kinds))
        low, high = ok.min(initial=low), ok.max(initial=high)
    if not (finite := counts[2:5].sum()):
        return Health(*counts.tolist())
    scale = 2.0 ** (np.frexp(max(-low, high))[1] - 1)  # So that sums and squares cannot overflow.
    mean = sum((x[np.isfinite(x)] / scale).sum() for x in map(as_real, blocks)) / finite
    squares = sum(((x[np.isfinite(x)] / scale - mean) ** 2).sum() for x in map(as_real, blocks))
    statistics = low, high, mean * scale, np.sqrt(squares / finite) * scale
    return Health(*counts.tolist(), *map(float, statistics))  # type: ignore[arg-type]


def has_inf_or_nan(tensor: object, value: Any) -> bool:
    """The built-in filter. It is false for values that are not numbers."""
    if isinstance(value, float | complex):
        return not cmath.isfinite(value)
    if not is_inexact(getattr(value, "dtype", None)):
        return False
    if is_spread(value):
        return any(has_inf_or_nan(tensor, piece.data) for piece in pieces(value))
    if on_accelerator(value):
        with reading():
            return not jnp.isfinite(value).all()
    return not np.isfinite(np.asarray(value)).all()


def difference(replayed: Any, recorded: Any) -> str | None:
    """How a replay's result departs from the run's by more than rounding, or None."""
    wrong, total = 0, 0
    alike = [p.spans for p in pieces(replayed)] == [p.spans for p in pieces(recorded)]
    sides = [[p.data for p in pieces(x)] if alike else [x] for x in (replayed, recorded)]
    for new, old in zip(*(map(to_numpy, side) for side in sides)):
        same = new == old
        if is_inexact(old.dtype) and not same.all():
            margin = 4 * float(jnp.finfo(old.dtype).eps) ** 0.5
            wide = np.complex128 if np.iscomplexobj(old) else np.float64
            with np.errstate(all="ignore"):
                new, old = new.astype(wide), old.astype(wide)
                largest = np.abs(old[np.isfinite(old)]).max(initial=0)
                same = np.isclose(new, old, 0, margin * largest + 1e-6, equal_nan=True)
        wrong, total = wrong + same.size - np.count_nonzero(same), total + same.size
    return f"{wrong:,} of its {total:,} elements differ" if wrong else None
