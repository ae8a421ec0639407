"""Whether two arrays agree up to rounding. NaN agrees with NaN, and an infinity with itself."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from .._compat import DType, Value
from ._dtypes import is_inexact
from ._transfer import pieces, to_numpy

_SAMPLE = 10_000  # Elements that are enough to tell an array's usual size.


def rounding_margin(dtype: DType) -> float:
    """The `margin` within which computing a result in another order leaves it: half the digits."""
    return 4 * float(jnp.finfo(dtype).eps) ** 0.5


def close(new: np.ndarray, old: np.ndarray, margin: float, floor: float = 0) -> np.ndarray:
    """Which elements differ by at most `floor` plus `margin` times the largest finite in `old`."""
    with np.errstate(all="ignore"):
        new, old = (x.astype(np.float32) if x.itemsize < 4 else x for x in (new, old))
        largest = float(np.abs(old).max(initial=0, where=np.isfinite(old)))
        return _same(new, old) | (np.abs(new - old) <= np.float64(margin * largest + floor))


def relative_errors(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How far apart each pair of elements is: 0 only if equal, and inf if just one is finite."""
    if (same := _same(x, y)).all():
        return np.broadcast_to(0.0, x.shape)
    with np.errstate(all="ignore"):
        wide = complex if np.iscomplexobj(x) or np.iscomplexobj(y) else float
        x, y = x.astype(wide), y.astype(wide)
        size = np.maximum(np.abs(x), np.abs(y))
        usual = np.unique(size[np.isfinite(size) & (size > 0)][:: size.size // _SAMPLE + 1])
        # Elements near 0 are held to the array's usual size. A mask's value counts once in it.
        floor = np.quantile(usual, 0.75, method="lower") if usual.size else 0
        errors = np.nan_to_num(np.abs(x - y) / (size + floor), nan=np.inf)
    return np.where(same, 0, np.where(errors > 0, errors, np.finfo(float).tiny))


def difference(replayed: Value, recorded: Value) -> str | None:
    """How a replay's result departs from the run's by more than rounding, or None."""
    wrong, total = 0, 0
    alike = [p.spans for p in pieces(replayed)] == [p.spans for p in pieces(recorded)]
    sides = [[p.data for p in pieces(x)] if alike else [x] for x in (replayed, recorded)]
    for new, old in zip(*(map(to_numpy, side) for side in sides)):
        same = new == old
        if is_inexact(old.dtype) and not same.all():
            same = close(new, old, rounding_margin(old.dtype), floor=1e-6)
        wrong, total = wrong + same.size - np.count_nonzero(same), total + same.size
    return f"{wrong:,} of its {total:,} elements differ" if wrong else None


def _same(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x == y) | ((x != x) & (y != y))
