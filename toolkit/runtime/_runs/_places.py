"""The instructions of one step, and the same place in the code in another step."""

from __future__ import annotations

import bisect
import linecache
from collections.abc import Hashable

from ..._compat import jaxprs
from .._call_sites import CallSite
from .._log import Code
from .._segment import SHIFT, SLOT
from ._boundaries import turns
from ._flow import DataFlow
from ._loops import around, outermost
from ._run import LoggedRun

_LONGEST_TAIL = 4096  # Entries after the last update of a run that may still be of its last step.


def extent(flow: DataFlow, run: LoggedRun, step: int) -> tuple[int, int]:
    """The positions at which a step begins and ends."""
    if (end := run.end(step)) is not None:
        return run.start(step), end
    anchor, event = run.anchor(step), run.event
    end = min(flow.log.end, (anchor >> SHIFT) + _LONGEST_TAIL) << SHIFT
    levels = [i for i, loop in enumerate(event.loops) if loop in run.loops]
    if not levels:
        return run.start(step), min(end, next(flow.events_after(anchor, event), end))
    home, ending = outermost(event.loops), event.loops[: levels[-1] + 1]
    end = next((at for at, loop in turns(flow, anchor, end - 1) if loop in ending), end)
    for base, code, span in flow.spans(anchor, end):
        for at in span:
            if outermost(around(code.sites[at])) != home:
                return run.start(step), base + at
    return run.start(step), end


def place(site: CallSite, anchor: CallSite) -> Hashable:
    """Where a site is, seen from that of its step's update.

    Callers that both have in common do not count, and the line at which they part goes by its text.
    So training that goes on in another cell has the same places.
    """
    if (found := site.derived.get(key := (place, anchor))) is None:
        frames = [
            f for f in site.stack.frames[site.stack.shared_depth(anchor.stack) :] if f.is_shown
        ]
        lines = (frame.location for frame in frames[:1])
        text = [linecache.getline(x.file, x.line).strip() or x.line for x in lines]
        found = site.derived[key] = (*text, *((frame.code, frame.offset) for frame in frames[1:]))
    return found


def _by_place(code: Code, anchor: CallSite) -> dict[Hashable, list[int]]:
    if (found := code.derived.get(key := (place, anchor))) is None:
        found = code.derived[key] = {}
        for at, (site, made) in enumerate(zip(code.sites, code.pattern.instructions)):
            found.setdefault((place(site, anchor), made.op.label), []).append(at)
    return found


class Place:
    """One result of one step, by which that of any other step is found."""

    def __init__(self, flow: DataFlow, run: LoggedRun, step: int, address: int) -> None:
        self._flow, self._run = flow, run
        position = flow.maker(address)
        self._op, _, slots = flow.instruction(position)
        self._result = (address & SLOT) - slots.start
        self._is_update = position == run.anchor(step) and run.event.is_call and run.is_carried
        self._key = place(flow.site(position), flow.site(run.anchor(step))), self._op.label
        visits = [] if self._is_update else self._visits(step)
        # It counts from the update, since what comes before may be another model's turn.
        before = bisect.bisect_left(visits, run.anchor(step))
        self._nth = visits.index(position) - before if position in visits else None

    def _visits(self, step: int) -> list[int]:
        flow, anchor = self._flow, self._flow.site(self._run.anchor(step))
        return [
            base + at
            for base, code, span in flow.spans(*extent(flow, self._run, step))
            for at in _by_place(code, anchor).get(self._key, ())
            if at in span
        ]

    def address_in(self, step: int, by_path: bool = True) -> int | None:
        """None if that step has no such result or, without `by_path`, another tree of results."""
        if not self._flow.log.has(position := self._run.anchor(step)):
            return None
        if not self._is_update:
            if self._nth is None:
                return None
            visits = self._visits(step)
            if not 0 <= (nth := bisect.bisect_left(visits, position) + self._nth) < len(visits):
                return None
            position = visits[nth]
        op, _, slots = self._flow.instruction(position)
        if op is not self._op and op.users_jit and self._op.users_jit:
            ours, theirs = (
                jaxprs.result_paths(x.jaxpr.eqns[0].params["jaxpr"]) for x in (self._op, op)
            )
            if ours != theirs:  # A step that also logs has more results.
                path = ours[self._result] if ours and by_path else None
                return position & ~SLOT | slots[theirs.index(path)] if path in theirs else None
        if len(slots) != len(self._op.outs):
            return None
        return position & ~SLOT | slots[self._result]
