"""One tensor against its partner, and the answer that a whole comparison gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._values import relative_errors
from ...graph import Tensor
from ._foreign import Foreign


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One tensor of the first run against its partner in the second."""

    tensor: Tensor
    other: Tensor | Foreign
    iterations: tuple[int, ...]  # Of each loop around either of them, outermost first.
    error: float  # The largest relative error of any element.
    element: tuple[int, ...]  # The first that is past the tolerance, or else the worst.
    values: tuple[object, object] | None  # Of that element in each run, if their shapes agree.
    tolerance: float
    rounding: float = 0  # The epsilon of the coarsest step in which the runs differed upstream.

    @property
    def parts(self) -> bool:
        return self.error > self.tolerance or self.values is None


class Divergence(NamedTuple):
    """Where two runs part, and how the rest of them compares."""

    first: Comparison  # It may lie inside a loop, a branch or a call.
    comparisons: Sequence[Comparison]  # Of every pair, in order.
    only_in_a: Sequence[str]
    only_in_b: Sequence[str]
    doubt: str | None = None  # Why the first pair may not belong together.


class Mismatch(NamedTuple):
    error: float
    element: tuple[int, ...]
    values: tuple[object, object] | None


def mismatch(x: np.ndarray, y: np.ndarray, tolerance: float) -> Mismatch:
    """The largest relative error, and the first element that is past the tolerance."""
    if x.shape != y.shape:
        return Mismatch(np.inf, (), None)
    errors = relative_errors(x, y)
    if not (largest := float(errors.max(initial=0))):
        return Mismatch(0.0, (), (None, None))
    at = np.argmax(errors > tolerance if largest > tolerance else errors)
    index = np.unravel_index(at, x.shape)
    return Mismatch(largest, tuple(map(int, index)), (x[index], y[index]))
