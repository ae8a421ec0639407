"""One step of a run, as a `Recording`, and the steps of a loop, as a `Timeline`."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .._compat import Value
from .._values import Criterion, take
from ..errors import NoHistoryError
from ..graph import Graph, Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A run of a graph, whose `arguments` hold its inputs, and what the run really gave."""

    graph: Graph
    results: tuple[Value, ...]  # One for each of `graph.outputs`: an array, or `Missing`.
    step: int | None = None
    error: Exception | None = None  # What the function raised, if it did.
    timeline: Timeline | None = None  # Where to look for the steps that computed its inputs.


class Version(NamedTuple):
    """A carried array, such as a weight, as one step left it."""

    value: Callable[[], Value]  # It may give `Missing`.
    # The step, with this array as its first output, or None if that step was let go.
    made_by: Callable[[], Recording | None]
    stored: bool = True  # False if `value` must compute it again.


class Timeline(abc.ABC):
    """The steps of one loop. It need not hold them all."""

    @abc.abstractmethod
    def steps(self) -> Sequence[int]:
        """The numbers of the steps that can be had, in order."""

    @abc.abstractmethod
    def recording(self, step: int) -> Recording:
        """One of those steps."""

    def structure(self, step: int) -> Hashable:
        """Equal only for steps whose graphs are the same, but for their arguments."""
        return step

    def arguments(self, step: int) -> tuple[Value, ...]:
        """The inputs of a step's graph, which need not be built for this. One may be `Missing`."""
        return self.recording(step).graph.arguments or ()

    def versions(self, recording: Recording, input: Tensor) -> Sequence[Version]:
        """What a carried input held after earlier steps, up to what `recording` was given.

        There are none for an input that is fed from outside, such as a batch.
        """
        return ()

    def require(self, step: int) -> None:
        """Raise an error that lists the steps that can be had, unless this is one of them."""
        if step in (steps := self.steps()):
            return
        groups = itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0])
        spans = ([number for _, number in group] for _, group in groups)
        listed = ", ".join(f"{s[0]} to {s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
        raise NoHistoryError(
            f"Step {step!r} is not in history. The steps kept are {listed or 'none'}."
        )


class RunningLoop(Timeline):
    """A loop that toolkit runs itself. It numbers the steps, and holds those that it is told to."""

    def __init__(self) -> None:
        self.count = 0
        self._held: dict[int, Recording | Callable[[], Recording]] = {}

    def next_number(self) -> int:
        self.count += 1
        return self.count - 1

    def hold(self, step: int, build: Callable[[], Recording]) -> None:
        """Keep a step. Its graph is built only if someone asks for it."""
        self._held[step] = build

    def forget(self, step: int) -> None:
        self._held.pop(step, None)

    def steps(self) -> list[int]:
        return sorted(self._held)

    def recording(self, step: int) -> Recording:
        self.require(step)
        if not isinstance(held := self._held[step], Recording):
            held = self._held[step] = dataclasses.replace(held(), step=step)
        return held


def first_bad_step(
    recording: Recording,
    input: Tensor,
    criterion: Criterion,
    element: tuple[int, ...] | None = None,
) -> Recording | None:
    """The earlier step in which an input went bad, or one `element` of it did.

    That array is the step's first output. None if no step that can still be had made it.
    """
    versions = recording.timeline.versions(recording, input) if recording.timeline else ()
    if len(versions) < 2:
        return versions[0].made_by() if versions else None

    @functools.cache
    def counts(i: int) -> tuple[int, ...]:
        value = versions[i].value()
        if element is not None and getattr(value, "is_fully_addressable", False):
            value = take(value, element)
        return criterion.count(value)

    last = len(versions) - 1
    grade = next((grade for grade, count in enumerate(counts(last)) if count), -1)
    # Read every version that is stored. Then bisect the one stretch between two of them in which
    # the count leaves its lowest level for good. That level is not 0 if the array holds a mask.
    read = [i for i, version in enumerate(versions) if version.stored or i in (0, last)]
    fewest = min(counts(i)[grade] for i in read)
    if fewest == counts(last)[grade]:
        whole = [criterion.count(versions[i].value()) if element else counts(i) for i in read]
        return versions[read[_last_bad_write([count[-1] for count in whole])]].made_by()
    low = max(i for i in read if counts(i)[grade] == fewest)
    high = read[read.index(low) + 1]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if counts(middle)[grade] <= fewest else (low, middle)
    return versions[high].made_by()


def _last_bad_write(counts: Sequence[int]) -> int:
    """In a buffer of NaN that each step fills further, the last version that fell behind, or 0."""
    changes = np.diff(counts)
    usual = np.median(changes)
    behind = np.flatnonzero(changes > usual)
    return int(behind[-1]) + 1 if usual < 0 and behind.size else 0
