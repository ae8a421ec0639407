"""What lazy mode remembers, within a budget of bytes."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..graph import Missing
from ._copies import whole
from ._flight import FlightRecorder

if TYPE_CHECKING:
    from ._segment import Segment

DEFAULT_BUDGET = 512 << 20
MOST_REPEATS = 128  # Traces with one structure, which in a loop means steps.
# Under the default budget, large steps are kept in smaller numbers: new memory is slow memory.
_FEWEST_REPEATS, _BYTES_FOR_REPEATS = 16, 64 << 20
MOST_SEGMENTS = 2048
_BYTES_PER_OP = 64

LEFT_BUDGET = "Pass a larger budget, as in `lazy(history=4 << 30)`, and run it again."
UNNEEDED = Missing("no result that was held depended on it, so history let it go.")
_TOO_LARGE = Missing(f"it did not fit in the history budget. {LEFT_BUDGET}")
_DELETED = Missing(
    "it was donated or deleted after lazy mode had finished with it. "
    "Make that call in lazy mode, which keeps a copy."
)


class Box:
    """One array that any number of remembered traces read."""

    __slots__ = ("key", "nbytes", "readers", "value")

    def __init__(self, value: Any, nbytes: int) -> None:
        self.value, self.key, self.nbytes, self.readers = value, id(value), nbytes, 0


def unbox(item: Any) -> Any:
    """The value of an input of a trace, or `Missing`."""
    return whole(_peek(item))


def _peek(item: Any) -> Any:
    value = item.value if type(item) is Box else item
    if type(value) is weakref.ref and (value := value()) is None:
        return _TOO_LARGE
    return _DELETED if hasattr(value, "is_deleted") and value.is_deleted() else value


class History:
    """Launched traces and their inputs. The oldest go first."""

    def __init__(self, bounded: bool = True) -> None:
        self.segments: collections.OrderedDict[Segment, None] = collections.OrderedDict()
        self.flight = FlightRecorder(_peek)
        self.nbytes = 0
        self._boxes: dict[int, Box] = {}
        self._bounded = bounded

    def keep(self, segment: Segment, held: Sequence[int], budget: int) -> None:
        """Remember a trace that was just launched, whose results in `held` are in use."""
        pattern = segment.pattern
        assert pattern is not None
        if not budget:
            return segment.release()
        inputs, boxes, before = segment.inputs, self._boxes, self.nbytes
        everything = segment.size == 1 or segment.direct or not self._bounded
        needed = None if everything else pattern.inputs_behind(held)
        if len(pattern.input_bytes) != len(inputs):
            pattern.input_bytes = list(map(_nbytes, inputs))
        for index, (value, nbytes) in enumerate(zip(inputs, pattern.input_bytes)):
            if needed is not None and index not in needed:
                inputs[index] = UNNEEDED
                continue
            if (box := boxes.get(id(value))) is None:
                box = boxes[id(value)] = Box(value, nbytes)
                self.nbytes += nbytes
            box.readers += 1
            inputs[index] = box
        self.nbytes += segment.size * _BYTES_PER_OP + _stored_bytes(segment)
        self.segments[segment] = None
        if self._bounded:
            pattern.kept.append(segment)
            self._trim(segment, budget, self.nbytes - before)

    def box(self, value: Any) -> Box:
        """A holder of `value` that keeps a copy if the array is donated."""
        if id(value) not in self._boxes:
            box = self._boxes[id(value)] = Box(value, _nbytes(value))
            self.nbytes += box.nbytes
        return self._boxes[id(value)]

    def _trim(self, newest: Segment, budget: int, added: int) -> None:
        most = MOST_REPEATS
        if budget == DEFAULT_BUDGET and added * most > _BYTES_FOR_REPEATS:
            most = max(_FEWEST_REPEATS, _BYTES_FOR_REPEATS // added)
        twins = newest.pattern.kept  # type: ignore[union-attr]
        while len(twins) > most and self._retire(twins[0], budget):
            pass
        while self.nbytes > budget or len(self.segments) > MOST_SEGMENTS:
            oldest = next(iter(self.segments))
            if oldest is newest:
                return self._shrink(newest, budget)
            if not self._retire(oldest, budget):
                return

    def _retire(self, segment: Segment, budget: int) -> bool:
        """Drop a trace, unless the flight recorder wants it. False while that cannot be told."""
        if not (segment.cleared or self.flight.examine(segment, self.segments)):
            return False
        del self.segments[segment]
        segment.pattern.kept.remove(segment)  # type: ignore[union-attr]
        if not self.flight.holds(segment):
            self._drop(segment)
        while self.flight.is_full() or (
            self.flight.pins and self.nbytes > budget and len(self.segments) < 2
        ):
            for unpinned in self.flight.unpin():
                if unpinned not in self.segments:
                    self._drop(unpinned)
        return True

    def _drop(self, segment: Segment) -> None:
        boxes, freed = self._boxes, segment.size * _BYTES_PER_OP + _stored_bytes(segment)
        for box in segment.inputs:
            if type(box) is Box:
                box.readers -= 1
                if not box.readers:
                    freed += box.nbytes
                    if boxes.get(box.key) is box:
                        del boxes[box.key]
        self.nbytes -= freed
        segment.release()

    def _shrink(self, segment: Segment, budget: int) -> None:
        """The newest trace alone is too large. Its largest inputs last while others hold them."""
        boxes = {box for box in segment.inputs if type(box) is Box and box.nbytes}
        for box in sorted(boxes, key=lambda box: -box.nbytes):
            if self.nbytes > budget:
                if self._boxes.get(box.key) is box:
                    del self._boxes[box.key]
                self.nbytes -= box.nbytes
                box.value, box.nbytes = weakref.ref(box.value), 0

    def replace(self, copies: Mapping[int, Any]) -> None:
        """Keep copies, given by the `id` of their originals, in the place of those."""
        for key, copy in copies.items():
            if (box := self._boxes.pop(key, None)) is not None:
                box.value, box.key = copy, id(copy)
                self._boxes.setdefault(box.key, box)

    def release(self) -> None:
        """Let go of a private history's arrays at once, and not when its cycles are collected."""
        for segment in self.segments:
            segment.release()
        self._boxes.clear()

    def clear(self) -> None:
        for segment in {*self.segments, *self.flight.segments()}:
            segment.pattern.kept.clear()  # type: ignore[union-attr]
            self._drop(segment)
        self.segments.clear()
        self.flight.pins.clear()


def _nbytes(value: Any) -> int:
    described = getattr(value, "aval", value)
    shape, dtype = getattr(described, "shape", ()), getattr(described, "dtype", None)
    return math.prod(shape) * getattr(dtype, "itemsize", 0)


def _stored_bytes(segment: Segment) -> int:
    return sum(map(_nbytes, segment.stored)) if segment.stored else 0


HISTORY = History()
