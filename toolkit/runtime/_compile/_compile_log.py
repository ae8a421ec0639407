"""Saying why a segment had to be compiled."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from ...graph import describe_type
from .. import _call_sites
from .._instructions import Pattern, index_of, is_scalar
from .._metrics import Compile, Totals
from .._segment import Segment

NOTICE_AFTER = 4  # New segments in a row at one line.


class RecompileWarning(UserWarning):
    """A loop's segment, or the signature of a jitted call in it, keeps changing."""


class _Earlier(NamedTuple):
    pattern: Pattern
    lines: list[_call_sites.CallSite]


class CompileLog:
    """The latest segments that were compiled, with which a new one is compared."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._recent: collections.deque[_Earlier] = collections.deque(maxlen=16)
        self._before_notice: _Earlier | None = None  # The new segment before the one that gets it.
        self._noticed: set[tuple[str, int]] = set()

    def clear(self) -> None:
        self._recent.clear()
        self._noticed.clear()
        self._before_notice = None

    def add(
        self, segment: Segment, pattern: Pattern, site: _call_sites.CallSite, seconds: float
    ) -> None:
        cause = _cause(segment, pattern, self._recent)
        self._totals.compiled.append(
            Compile(_call_sites.describe(site.line), segment.size, seconds, cause)
        )
        for op, _, _ in pattern.instructions:
            if op.note_compile:
                op.note_compile(seconds / len(pattern.instructions))
        self._recent.append(_Earlier(pattern, segment.trail[::2]))

    def notice(self, segment: Segment, pattern: Pattern, site: _call_sites.CallSite) -> str | None:
        """The one notice that a line gets when its segment keeps changing."""
        if site.misses == NOTICE_AFTER - 1:
            self._before_notice = _Earlier(pattern, segment.trail[::2])
        if site.misses != NOTICE_AFTER or site.line in self._noticed or not site.loops:
            return None
        self._noticed.add(site.line)
        others = [x for x in (*self._recent, self._before_notice) if x and x.pattern is not pattern]
        return (
            "The segment that ends here keeps changing, so it is compiled again or runs unfused: "
            f"{_cause(segment, pattern, others)}. `toolkit.metrics()` lists each compile."
        )


def warn_of_recompiles(message: str, site: _call_sites.CallSite) -> None:
    warnings.warn_explicit(message, RecompileWarning, *site.line)


def _cause(segment: Segment, pattern: Pattern, recent: Sequence[_Earlier]) -> str:
    sites = segment.trail[::2]
    lines = {site.line for site in sites}

    def likeness(earlier: _Earlier) -> float:
        theirs = {site.line for site in earlier.lines}
        return len(lines & theirs) / len(lines | theirs)

    nearest = max(reversed(recent), key=likeness, default=None)
    if nearest is None or likeness(nearest) < 0.3:
        return "a new segment"
    if nearest.pattern is pattern:
        return "more of its results are held than before, or a number that seemed fixed has changed"
    for at, (old, new) in enumerate(zip(nearest.pattern.instructions, pattern.instructions)):
        where = _call_sites.describe(sites[at].line)
        if old.op is new.op:
            if old.operands != new.operands and nearest.lines[at].line == sites[at].line:
                return f"`{new.op.label}` reads other arrays than before at {where}"
            if old.operands == new.operands:
                continue
        if old.op.label != new.op.label:
            return f"it has `{new.op.label}` where it had `{old.op.label}`, at {where}"
        if (line := nearest.lines[at].line) != sites[at].line:
            return f"it goes on to {where}, where it went to {_call_sites.describe(line)}"
        for operand, was, now in zip(new.operands, old.op.ins, new.op.ins):
            if was != now:
                held = operand < 0 and not is_scalar(operand) and segment.holders[index_of(operand)]
                what = f"`{held.name}`" if held else f"an operand of `{new.op.label}`"
                return f"{what} went from {_type(was)} to {_type(now)} at {where}"
        if old.op.outs != new.op.outs:
            was, now = _type(old.op.outs[0]), _type(new.op.outs[0])
            return f"the result of `{new.op.label}` went from {was} to {now} at {where}"
        return f"a static argument or a setting of `{new.op.label}` changed at {where}"
    before, after = len(nearest.pattern.instructions), len(pattern.instructions)
    if before != after:
        return f"it went from {before} to {after} operations"
    return "its inputs are on other devices, or sharded differently"


def _type(aval: object) -> str:
    return "weak " * getattr(aval, "weak_type", False) + describe_type(aval)
