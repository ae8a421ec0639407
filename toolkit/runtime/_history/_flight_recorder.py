"""The flight recorder: it pins the step at which a carried array gained NaN or inf elements.

Bad values stay in a loop's state, so nothing is checked until a segment is about to leave
history. Then one look at the newest finished step usually clears all the steps between the two.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..._compat import Value
from ..._values import NON_FINITE, BadCount, count_bad
from .._instructions import Pattern
from .._segment import Segment

MOST_PINS = 8
_LONGEST_STEP = 64  # Segments.

CLEAN = BadCount()


class Pin(NamedTuple):
    nan: bool
    segments: tuple[Segment, ...]


class FlightRecorder:
    def __init__(self, unbox: Callable[[Value], Value]) -> None:
        self.pins: list[Pin] = []
        self._unbox = unbox
        self._met: weakref.WeakKeyDictionary[Pattern, object] = weakref.WeakKeyDictionary()

    def segments(self) -> Iterator[Segment]:
        return (segment for pin in self.pins for segment in pin.segments)

    def holds(self, segment: Segment) -> bool:
        return bool(self.pins) and segment in self.segments()

    def examine(self, oldest: Segment, alike: Iterable[Segment], kept: Iterable[Segment]) -> bool:
        """Pin the step of `oldest` if it went bad. False while the device is still computing it."""
        repeats = [s for s in alike if s.session is oldest.session]
        later = (s for s in kept if s.session is oldest.session and s.start >= oldest.start)
        if len(repeats) < 2:
            step = list(itertools.islice(later, 2))
            if len(step) < 2:
                return True
            if not self._is_ready(step[1]):
                return False
            before, after = (_total(self._health(s, s is oldest)) for s in step)
            self._pin_if_worse([before], [after], step[:1])
            return True
        newest = next((s for s in repeats[:0:-1] if self._is_ready(s)), None)
        if newest is None:
            return False
        assert oldest.pattern
        if self._met.get(oldest.pattern) is not oldest.session.token:
            # What it read was made by a segment of another structure, and only it points there.
            self._met[oldest.pattern] = oldest.session.token
            self._pin_if_worse([CLEAN], [_total(self._health(oldest))], [oldest])
        if not _got_worse(self._health(oldest), self._health(newest)):
            for repeat in repeats[: repeats.index(newest)]:
                repeat.cleared = True
        else:
            step = list(itertools.takewhile(lambda s: s is not repeats[1], later))[:_LONGEST_STEP]
            self._pin_if_worse(self._health(oldest), self._health(repeats[1]), step)
        return True

    def _is_ready(self, segment: Segment) -> bool:
        values = map(self._unbox, segment.inputs)
        return all(x.is_ready() for x in values if hasattr(x, "is_ready"))

    def _health(self, segment: Segment, everything: bool = False) -> list[BadCount]:
        """The counts of each input that an earlier segment computed."""
        if everything or segment.health is None:
            pairs = zip(segment.inputs, segment.links)
            counts = [_count(self._unbox(x)) if link or everything else CLEAN for x, link in pairs]
            if everything:
                return counts
            segment.health = counts
        return segment.health

    def _pin_if_worse(
        self, before: list[BadCount], after: list[BadCount], step: list[Segment]
    ) -> None:
        if _got_worse(before, after):
            nan = any(new.nan > old.nan for old, new in zip(before, after))
            self.pins.append(Pin(nan, tuple(step)))

    def is_full(self) -> bool:
        return len(self.pins) > MOST_PINS

    def unpin(self) -> list[Segment]:
        """Give up the pin that explains least, and return the segments that only it held."""
        session = self.pins[-1].segments[0].session
        foreign = [pin for pin in self.pins if pin.segments[0].session is not session]
        nans = [pin for pin in self.pins if pin.nan]
        infs = [pin for pin in self.pins if not pin.nan]
        if foreign:
            least = foreign[0]
        elif len(nans) > max(len(infs), 1) or not infs:
            least = nans[-1]  # A NaN that only spread.
        elif nans and self.pins[-1] is infs[-1]:
            least = infs[-1]
        else:
            least = infs[len(infs) // 2]  # The first and the latest say most.
        self.pins.remove(least)
        return [segment for segment in least.segments if not self.holds(segment)]


def _count(value: Value) -> BadCount:
    """A Python number, such as an infinite bound, is no part of a loop's state."""
    return count_bad(value) if hasattr(value, "dtype") else CLEAN


def _total(counts: list[BadCount]) -> BadCount:
    return BadCount(sum(count.nan for count in counts), sum(count.bad for count in counts))


def _got_worse(before: list[BadCount], after: list[BadCount]) -> bool:
    return any(map(NON_FINITE.got_worse, before, after))
