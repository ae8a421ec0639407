"""Running a segment: from the compile cache, by compiling it, or one operation at a time."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Sequence
from typing import Any

from ..._cache import Cache
from ..._compat import Value, config, tracing
from .._advice import SteadyTraces
from .._call_sites import CallSite
from .._instructions import Pattern
from .._metrics import Totals
from .._segment import Segment
from . import _policy
from ._compile_log import NOTICE_AFTER, CompileLog
from ._program import Target, run_each
from ._scalars import WrongGuess
from ._unrolled_loops import program_for

MOST_PATTERNS = 512
MOST_INSTRUCTIONS = 200_000  # In all compiled patterns together.

_UNLESS_A_GUESS_WAS_WRONG = contextlib.suppress(WrongGuess)


class Compiler:
    """Patterns that have no program wait in a cache of their own, and so displace no program."""

    def __init__(self, totals: Totals) -> None:
        self._totals, self.log = totals, CompileLog(totals)
        self.steady = SteadyTraces()
        self._compiled = Cache[Hashable, Pattern](MOST_INSTRUCTIONS, _drop_program)
        self._waiting = Cache[Hashable, Pattern](MOST_PATTERNS // 2)
        self._latest = Pattern(())  # Comparing with it is quicker than hashing.

    def clear(self) -> None:
        self.log.clear()
        self.steady.clear()
        self._compiled.clear()
        self._waiting.clear()
        self._latest = Pattern(())

    def pattern_of(self, code: Sequence[Any], placement: Hashable) -> Pattern:
        if (key := (placement, *code)) == self._latest.key:
            return self._latest
        if pattern := self._compiled.use(key) or self._waiting.use(key):
            self._latest = pattern
            return pattern
        pattern = Pattern(code, placement)
        return self._waiting.put(pattern.key, pattern)

    def run(
        self, segment: Segment, pattern: Pattern, slots: list[int], site: CallSite
    ) -> dict[int, Value]:
        """The results in `slots` of a segment that was cut at `site`. One may be a `Failure`."""
        program, placed = pattern.program, bool(segment.places)
        pattern.runs += 1
        is_new = pattern.runs == 1 and len(pattern.instructions) > 1
        if site.block is not segment.session.token and site.misses < NOTICE_AFTER - 1:
            site.misses = 0
        site.block, site.misses = segment.session.token, (site.misses + 1) * is_new
        try:
            if program is not None and program.outputs.issuperset(slots):
                with _UNLESS_A_GUESS_WAS_WRONG:
                    pattern.recording_seconds += (launch := time.perf_counter()) - segment.began
                    values = program(segment.inputs, segment.scalars)
                    segment.program = program
                    if not pattern.runs & (pattern.runs - 1):  # Each time that they double.
                        self.steady.look(segment, pattern, site, values.values(), launch)
                    return values
            must = program or (placed and tracing.is_distributed())  # Processes run in lockstep.
            if must or _policy.should_fuse(pattern, site, segment.is_partial):
                outputs = {*slots, *(program.outputs if program else ())}
                return self._compile(segment, pattern, outputs, site)
        except Exception:  # One at a time, only what depends on the fault is lost.
            pattern.failures += 1
        if site.misses >= NOTICE_AFTER:
            _policy.note_keeps_changing(segment.trail[0])
        inputs, scalars = segment.inputs, segment.scalars
        return run_each(pattern.instructions, slots, inputs, scalars, placed, self._totals)

    def _compile(
        self, segment: Segment, pattern: Pattern, slots: set[int], site: CallSite
    ) -> dict[int, Value]:
        start, guess = time.perf_counter(), pattern.program is None
        target = Target(segment.places, config.default_device(segment.settings), self._totals)
        # What the debugger records seldom runs again.
        once = segment.session.private and pattern.runs == 1 and _policy.is_quick_to_run(pattern)
        program = program_for(pattern.instructions, slots, target, segment.scalars, guess, once)
        values = program(segment.inputs, segment.scalars)
        if not once:
            pattern.program = segment.program = program
            self._waiting.discard(pattern.key)
            weight = max(len(pattern.instructions), MOST_INSTRUCTIONS // MOST_PATTERNS)
            self._compiled.put(pattern.key, pattern, weight)
        self.log.add(segment, pattern, site, time.perf_counter() - start)
        return values


def _drop_program(pattern: Pattern) -> None:
    pattern.program = None
