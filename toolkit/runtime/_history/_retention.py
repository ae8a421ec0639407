"""What lazy mode remembers, within a budget of bytes."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Mapping, Sequence

from ..._compat import Value
from ...graph import Missing
from .._instructions import Pattern
from .._segment import Segment
from ._copies import whole
from ._flight_recorder import FlightRecorder

DEFAULT_BUDGET = 512 << 20
MOST_REPEATS = 128  # Segments with one structure, which in a loop means steps.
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


class KeptArray:
    """One array that any number of remembered segments read."""

    __slots__ = ("key", "nbytes", "readers", "value")

    def __init__(self, value: Value, nbytes: int) -> None:
        self.value, self.key, self.nbytes, self.readers = value, id(value), nbytes, 0


def unbox(item: Value) -> Value:
    """The value of an input of a segment, or `Missing`."""
    return whole(_peek(item))


def _peek(item: Value) -> Value:
    value = item.value if type(item) is KeptArray else item
    if type(value) is weakref.ref and (value := value()) is None:
        return _TOO_LARGE
    return _DELETED if hasattr(value, "is_deleted") and value.is_deleted() else value


class History:
    """Launched segments and their inputs. The oldest go first."""

    def __init__(self, bounded: bool = True) -> None:
        self.segments: collections.OrderedDict[Segment, None] = collections.OrderedDict()
        self.flight = FlightRecorder(_peek)
        self.nbytes = 0
        self._boxes: dict[int, KeptArray] = {}
        self._alike: dict[Pattern | None, collections.deque[Segment]] = {}
        self._bounded = bounded

    def keep(self, segment: Segment, held: Sequence[int], budget: int, direct: bool) -> None:
        """Remember a segment that was just launched, whose results in `held` are in use.

        `direct` says that each of its operations ran as it was recorded.
        """
        pattern = segment.pattern
        assert pattern is not None
        if not budget:
            return segment.release()
        inputs, boxes, before = segment.inputs, self._boxes, self.nbytes
        everything = segment.size == 1 or direct or not self._bounded
        needed = None if everything else pattern.inputs_behind(held)
        if len(pattern.input_bytes) != len(inputs):
            pattern.input_bytes = list(map(_nbytes, inputs))
        for index, (value, nbytes) in enumerate(zip(inputs, pattern.input_bytes)):
            if needed is not None and index not in needed:
                inputs[index] = UNNEEDED
                continue
            if (box := boxes.get(id(value))) is None:
                box = boxes[id(value)] = KeptArray(value, nbytes)
                self.nbytes += nbytes
            box.readers += 1
            inputs[index] = box
        self.nbytes += segment.size * _BYTES_PER_OP + _stored_bytes(segment)
        self.segments[segment] = None
        if self._bounded:
            self._alike.setdefault(pattern, collections.deque()).append(segment)
            self._trim(segment, budget, self.nbytes - before)

    def box(self, value: Value) -> KeptArray:
        """A holder of `value` that keeps a copy if the array is donated."""
        if id(value) not in self._boxes:
            box = self._boxes[id(value)] = KeptArray(value, _nbytes(value))
            self.nbytes += box.nbytes
        return self._boxes[id(value)]

    def _trim(self, newest: Segment, budget: int, added: int) -> None:
        most = MOST_REPEATS
        if budget == DEFAULT_BUDGET and added * most > _BYTES_FOR_REPEATS:
            most = max(_FEWEST_REPEATS, _BYTES_FOR_REPEATS // added)
        alike = self._alike[newest.pattern]
        while len(alike) > most and self._retire(alike[0], budget):
            pass
        while self.nbytes > budget or len(self.segments) > MOST_SEGMENTS:
            oldest = next(iter(self.segments))
            if oldest is newest:
                return self._shrink(newest, budget)
            if not self._retire(oldest, budget):
                return

    def _retire(self, segment: Segment, budget: int) -> bool:
        """Drop a segment, unless the flight recorder wants it. False while that cannot be told."""
        alike = self._alike[segment.pattern]
        if not (segment.cleared or self.flight.examine(segment, alike, self.segments)):
            return False
        del self.segments[segment]
        alike.remove(segment)
        if not alike:
            del self._alike[segment.pattern]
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
            if type(box) is KeptArray:
                box.readers -= 1
                if not box.readers:
                    freed += box.nbytes
                    if boxes.get(box.key) is box:
                        del boxes[box.key]
        self.nbytes -= freed
        segment.release()

    def _shrink(self, segment: Segment, budget: int) -> None:
        """The newest segment alone is too large. Its largest inputs last while others hold them."""
        boxes = {box for box in segment.inputs if type(box) is KeptArray and box.nbytes}
        for box in sorted(boxes, key=lambda box: -box.nbytes):
            if self.nbytes > budget:
                if self._boxes.get(box.key) is box:
                    del self._boxes[box.key]
                self.nbytes -= box.nbytes
                box.value, box.nbytes = weakref.ref(box.value), 0

    def replace(self, copies: Mapping[int, Value]) -> None:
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
            self._drop(segment)
        self.segments.clear()
        self._alike.clear()
        self.flight.pins.clear()


def _nbytes(value: Value) -> int:
    described = getattr(value, "aval", value)
    shape, dtype = getattr(described, "shape", ()), getattr(described, "dtype", None)
    return math.prod(shape) * getattr(dtype, "itemsize", 0)


def _stored_bytes(segment: Segment) -> int:
    return sum(map(_nbytes, segment.stored)) if segment.stored else 0
