"""One step of a run, as a `Recording`, and the steps of a loop, as a `Timeline`."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._compat import Value
from .._values import Criterion, take
from ..errors import NoHistoryError
from ..graph import Graph, Missing, Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A run of a graph, whose `arguments` hold its inputs, and what the run really gave."""

    graph: Graph
    results: tuple[Value, ...]  # One for each of `graph.outputs`: an array, or `Missing`.
    step: int | None = None
    error: Exception | None = None  # What the function raised, if it did.
    timeline: Timeline | None = None  # Where to look for the steps that computed its inputs.
    doubt: str | None = None  # Why its inputs, which a replay gave, may not be the run's.


class Versions(NamedTuple):
    """An array, such as a weight or the loss, as each of `size` steps in a row left it."""

    size: int
    stored: Callable[[], Sequence[int]]  # Those that `value` need not compute again.
    value: Callable[[int], Value]  # It may give `Missing`.
    # The step, with this array as its first output. If that was let go, it raises `NoHistoryError`.
    made_by: Callable[[int], Recording]
    # For a number: the versions that were logged as the run went, and their values.
    logged: Callable[[], tuple[np.ndarray, np.ndarray]] = lambda: (np.zeros(0, int), np.zeros(0))


def ranges_of(steps: Sequence[int]) -> list[range]:
    groups = itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    return [range(span[0], span[-1] + 1) for span in spans]


def listed(ranges: Iterable[range]) -> str:
    """Such as "0 to 9, 40, 90 to 99"."""
    parts = [f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in ranges]
    if len(parts) > 12:
        parts[6:-5] = [f"{len(parts) - 11:,} more stretches"]
    return ", ".join(parts) or "none"


class Timeline(abc.ABC):
    """The steps of one loop. It need not hold them all."""

    @abc.abstractmethod
    def steps(self) -> Sequence[int]:
        """The numbers of the steps that can be had, in order."""

    @abc.abstractmethod
    def recording(self, step: int) -> Recording:
        """One of those steps."""

    def versions(self, recording: Recording, tensor: Tensor) -> Versions | None:
        """What a carried input, or an output, was in earlier steps, up to that of `recording`.

        None for an input that is fed from outside, such as a batch.
        """
        return None

    def require(self, step: int) -> None:
        """Raise an error that lists the steps that can be had, unless this is one of them."""
        if step in (steps := self.steps()):
            return
        kept = listed(ranges_of(steps))
        raise NoHistoryError(f"Step {step!r} is not in history. The steps kept are {kept}.")


def first_bad_step(
    recording: Recording,
    tensor: Tensor,
    criterion: Criterion,
    element: tuple[int, ...] | None = None,
) -> Recording | None:
    """The step in which an input or an output went bad for good, or one `element` of it did.

    That array is the step's first output. None if no step made it. If the step was let go, it gives
    the next one, and failing that raises `NoHistoryError`.
    """
    if not (versions := recording.timeline and recording.timeline.versions(recording, tensor)):
        return None
    first = _went_bad(versions, criterion, element) if versions.size > 1 else 0
    try:
        return versions.made_by(first)
    except NoHistoryError:
        if first + 1 == versions.size:
            raise
        return versions.made_by(first + 1)


def _went_bad(versions: Versions, criterion: Criterion, element: tuple[int, ...] | None) -> int:
    @functools.cache
    def counts(i: int, element: tuple[int, ...] | None = element) -> tuple[int, ...] | None:
        if isinstance(value := versions.value(i), Missing):
            return None
        if element is not None and getattr(value, "is_fully_addressable", False):
            value = take(value, element)
        return criterion.count(value)

    last = versions.size - 1
    if (final := counts(last)) is None:
        return last
    grade = next((grade for grade, count in enumerate(final) if count), -1)
    # Read every version that is stored. Then bisect the one stretch between two of them in which
    # the count leaves its lowest level for good. That level is not 0 if the array holds a mask.
    stored = ((i, counts(i)) for i in sorted({0, *versions.stored(), last}))
    read = {i: count[grade] for i, count in stored if count is not None}
    order, fewest = list(read), min(read.values())
    if fewest == final[grade] and order[0] == 0:
        whole = [(counts(i, None) or (0,))[-1] for i in (0, last)]
        if whole[1] >= whole[0] or any(counts(i, None) is None for i in range(last)):
            return 0
        return _last_bad_write([(counts(i, None) or (0,))[-1] for i in range(last + 1)])
    # A version that cannot be had counts as good, so the search ends just after those.
    fewest = min(fewest, final[grade] - 1)
    low = max((i for i in order if read[i] <= fewest), default=-1)
    high = next(i for i in order if i > low)
    while high - low > 1:
        middle = (low + high) // 2
        is_bad = (count := counts(middle)) is not None and count[grade] > fewest
        low, high = (low, middle) if is_bad else (middle, high)
    return high


def _last_bad_write(counts: Sequence[int]) -> int:
    """In a buffer of NaN that each step fills further, the last version that fell behind, or 0."""
    changes = np.diff(counts)
    usual = np.median(changes)
    behind = np.flatnonzero(changes > usual)
    return int(behind[-1]) + 1 if usual < 0 and behind.size else 0
