"""The statistics that are shown for an array: its kinds of elements, its range and its mean."""

from __future__ import annotations

import dataclasses

import numpy as np

from .._compat import Value
from ._dtypes import as_real, is_numeric
from ._transfer import pieces, reading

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


def health(value: Value) -> Health | None:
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
