"""Code whose segment has stopped changing, and whose time goes into recording it again.

The device runs one step while Python records the next, so its time is hidden. Now and then we wait
for a step, but only for as long as would still leave `jit` a large gain.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..._cache import Cache
from ..._compat import Value
from .. import _call_sites
from .._call_sites import CallSite
from .._instructions import Pattern
from .._metrics import Unjitted
from .._segment import Segment

_FIRST_LOOK = 16  # Runs of a pattern. It is looked at again each time that their number doubles.
_GAIN = 2  # How many times as fast a step must become.
_FEWEST_OPS = 16  # In one call. A jitted call costs as much as recording a few.
_SLOWEST_OP = 40e-6  # Seconds to record one. Any more is put down to the program's own Python.


class _Look(NamedTuple):
    runs: int
    time: float
    recording_seconds: float


class SteadyTraces:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._looks = Cache[Pattern, _Look](64)
        self._found = Cache[tuple[str, str], Unjitted](16)

    def clear(self) -> None:
        self._looks.clear()
        self._found.clear()

    def listed(self) -> tuple[Unjitted, ...]:
        return tuple(self._found.values())

    def look(
        self,
        segment: Segment,
        pattern: Pattern,
        cut: CallSite,
        results: Collection[Value],
        launch: float,
    ) -> None:
        """A pattern's program was launched at that time, in its 2nd, 4th, 8th... run."""
        if pattern.runs < _FIRST_LOOK or segment.size < _FEWEST_OPS or segment.session.private:
            return
        if before := self._looks.get(pattern):
            runs = pattern.runs - before.runs
            step = (self._clock() - before.time) / runs
            recording = (pattern.recording_seconds - before.recording_seconds) / runs
            # With `jit`, a step would take the rest of Python's time, or else the device's.
            rest = step - min(recording, segment.size * _SLOWEST_OP)
            if rest < step / _GAIN and self._is_ready(results, launch + step / _GAIN):
                running = self._clock() - launch
                if place := _place_of(segment, cut):
                    self._found.put(place, Unjitted(*place, pattern.runs, recording, running))
        self._looks.put(pattern, _Look(pattern.runs, self._clock(), pattern.recording_seconds))

    def _is_ready(self, results: Collection[Value], deadline: float) -> bool:
        while self._clock() < deadline:
            if all(x.is_ready() for x in results):
                return True
            time.sleep(0)
        return False


def _place_of(segment: Segment, cut: CallSite) -> tuple[str, str] | None:
    """The function that a loop calls for nearly all of a segment, or else its body, and where."""
    sites = collections.Counter[CallSite](segment.trail[::2])
    loops = [loop for loop in cut.loops if all(loop in site.loops for site in sites)]
    turns = min(sites.values()) if segment.is_partial else 1
    if not loops or segment.size < _FEWEST_OPS * turns:
        return None
    depth = loops[-1].depth
    calls: collections.Counter[tuple[str, tuple[str, int]]] = collections.Counter()
    for site, count in sites.items():
        caller, *inner = site.stack.frames[depth:]
        name = next((frame.code.co_name for frame in inner if frame.is_users), "")
        calls[name, caller.location[:2]] += count
    (name, line), count = calls.most_common(1)[0]
    is_one_call = name and count >= 0.9 * segment.size
    return f"`{name}`" if is_one_call else "The loop's body", _call_sites.describe(line)
