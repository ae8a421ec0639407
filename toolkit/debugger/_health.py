"""What kinds of numbers a value holds, and fetching parts of values from their devices."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compat import jaxprs
from ..graph import Tensor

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


def is_inexact(dtype: Any) -> bool:
    """Whether values of this dtype can be NaN or infinite."""
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def is_numeric(dtype: Any) -> bool:
    """Whether this is a dtype of numbers or booleans, and not of PRNG keys or the like."""
    return dtype is not None and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def to_numpy(value: Any) -> np.ndarray:
    """A value on the host. PRNG keys become their words, along one more axis."""
    if jnp.issubdtype(getattr(value, "dtype", np.bool_), jax.dtypes.prng_key):
        with jaxprs.eagerly():
            value = jax.random.key_data(value)
    return np.asarray(value)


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
    flat = np.asarray(value).reshape(-1)
    blocks = [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]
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


def has_inf_or_nan(tensor: Tensor | None, value: Any) -> bool:
    """The built-in filter. It is false for values that are not numbers."""
    if not is_inexact(getattr(value, "dtype", None)):
        return False
    pieces = [s.data for s in value.addressable_shards] if is_spread(value) else [value]
    return not all(np.isfinite(np.asarray(piece)).all() for piece in pieces)


def is_spread(value: Any) -> bool:
    """Whether an array lies on more than one device."""
    return isinstance(value, jax.Array) and len(value.sharding.device_set) > 1
