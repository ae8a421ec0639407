"""What it means for an array to be bad, and for a step to have made it worse."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from .._compat import Value
from ._non_finite import BadCount, count_bad

Counts = tuple[int, ...]


class Criterion(Protocol):
    """A test of an array's elements, which may tell several grades of bad."""

    def count(self, value: Value) -> Counts:
        """For each grade, worst first, how many elements are that bad or worse."""

    def worst_elements(self, array: np.ndarray) -> np.ndarray:
        """A mask of the elements of the worst grade that the array has."""

    def got_worse(self, before: Counts, after: Counts) -> bool:
        """Whether an array gained bad elements. A mask of -inf that is only carried gains none."""


class NonFinite:
    """NaN is bad, and so, less gravely, is an infinity."""

    def count(self, value: Value) -> BadCount:
        return count_bad(value)

    def worst_elements(self, array: np.ndarray) -> np.ndarray:
        nan = np.isnan(array)
        return np.asarray(nan if nan.any() else np.isinf(array))

    def got_worse(self, before: Counts, after: Counts) -> bool:
        return any(new > old for old, new in zip(before, after))


NON_FINITE = NonFinite()
