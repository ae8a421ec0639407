"""Recording: one `lazy()` block or notebook cell, on one thread."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._compat import jaxprs, tracing
from . import _explain, _ops, _policy, _sites
from ._array import LazyArray
from ._history import DEFAULT_BUDGET, History
from ._input_names import InputNames
from ._inputs import admit, place_results
from ._metrics import TOTALS
from ._ops import Op
from ._pattern import Pattern
from ._segment import LOCK, Segment
from ._sites import SITES, CallSite
from ._steps import Step, Steps

LONGEST = 4096  # Operations after which a trace is cut where its loop comes round again.
READ = "a value was read"

SESSIONS: set[Session] = set()  # Those that are recording, on any thread.
LAUNCHED: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=1 << 14)
OBSERVERS: list[Callable[[Step], None]] = []

_ref, _traceback, _source = weakref.ref, tracing.traceback_here, tracing.source
_UNSEEN: Any = object()


class Session:
    """The pending trace, and the decisions about where to cut it."""

    def __init__(self, history: History, budget: int, entry: CallSite, private: bool) -> None:
        self.history, self.budget, self.entry = history, budget, entry
        self.private = private  # It records one call for the debugger.
        self.uploads: list[int] = []  # If so, the positions at which NumPy's floats came in.
        # If so, it also gives the JAX array that stands for some NumPy data, or else None.
        self.shadow_of: Callable[[Any], Any] = lambda data: None
        self.token = object()
        self.trace: Any = False  # The one that records into it.
        self.segment: Segment | None = None
        self.position = 0  # Operations in the segments before the pending one.
        self.latest: Pattern | None = None
        self.differentiating = 0
        # For the tape: each array that was deleted meanwhile and its copy, by the array's `id`.
        self.rescued: dict[int, tuple[Any, Any]] = {}
        self.steps = Steps(entry, self._step_ended)
        self.names = InputNames(entry)
        self.site: Any = None  # Of the latest operation.
        self._anchor: CallSite | None = None
        self._ended: list[Step] = []

    @property
    def recorded(self) -> int:
        return self.position + (self.segment.size if self.segment else 0)

    @property
    def remembers(self) -> bool:
        return bool(self.budget or OBSERVERS)  # Observers read each step back from history.

    def record(
        self, op: Op, args: Sequence[Any], detail: Any = None, traceback: Any = None
    ) -> list[Any] | None:
        """Add an operation to the pending trace. None means that it must be run as it is."""
        with LOCK:
            return self.append(op, args, detail, self.arrive(traceback or _traceback()))

    def arrive(self, traceback: Any) -> CallSite:
        """Follow the program to the site of its next operation."""
        site = SITES.get(traceback) or _sites.site_of(traceback)
        if not self.differentiating:
            move = site.moves.get(self.site, _UNSEEN)
            if move is not None and move is not self.steps.idle:
                self.visit(site)
            self.site = site
        return site

    def append(self, op: Op, args: Sequence[Any], detail: Any, site: CallSite) -> Any:
        """The rest of `record`, for a caller that holds the lock. Common cases are written out."""
        segment = self.segment
        if segment is None or segment.settings is not op.settings or segment.size >= segment.room:
            segment = self._make_room(op, site)
        handles = segment.handles
        slot = len(handles)
        code: list[Any] = [op, slot]
        for x in args:
            if type(x) is LazyArray and x._segment is segment:
                code.append(x._slot)
            elif type(x) is float and -3e38 < x < 3e38:
                segment.scalars.append(x)
                code.append(1 - 2 * len(segment.scalars))
            else:
                code.append(admit(segment, x, op.ins[len(code) - 2], site))
        if op.place or segment.places:
            segment.trace = False
            if not place_results(segment, op, code[2:], slot):
                return None
        results = []
        for aval in op.outs:
            x = LazyArray()
            x.aval = aval
            x._segment = segment
            x._slot = slot
            x._real = None
            slot += 1
            handles.append(_ref(x))
            results.append(x)
        if segment.direct:
            segment.run_now(op, args, code, results)
        # No call comes between these lines, so an interrupt cannot either.
        segment.trail += site, detail or _source.context
        segment.code += code
        segment.size += 1
        return results

    def visit(self, site: CallSite) -> None:
        """Follow the user's loops to `site`, and cut the trace if a step has ended."""
        move = site.moves.get(self.site, _UNSEEN)
        if move is _UNSEEN:
            move = site.move_from(self.site)
        self.site = site
        if move is not None:
            with LOCK:
                pending = self.segment.size if self.segment else 0
                turned = move[0] if isinstance(move, tuple) else move
                if self.steps.move(site, turned, self.position + pending, pending) or self._ended:
                    self.cut("a step of a loop ended", site)
                    self._report()
                elif turned and self.segment and self.steps.may_be_steps():
                    self.segment.note_carried()

    def _make_room(self, op: Op, site: CallSite) -> Segment:
        if (segment := self.segment) is not None:
            if segment.pattern is not None:
                self.cut("a cut was interrupted", site)
            elif segment.settings is not op.settings:
                self.cut("a JAX setting changed", site)
            elif segment.direct:
                if (
                    segment.size < LONGEST
                    and segment.direct == READ
                    and not segment.holds_too_much()
                    and _policy.is_read_at_once(site)
                ):
                    return segment
                self.cut(segment.direct, site)
            elif segment.holds_too_much():
                self.cut("the trace kept too much data alive", site)
            elif self._is_place_to_cut(segment, site):
                self.cut("the trace grew too long", site)
            else:
                segment.room = LONGEST
                return segment
        segment, now = self.open_segment(op.settings), _ops.context()
        if now is not None and now.settings is op.settings:
            segment.trace, segment.context = self.trace, now
        if tracing.is_distributed():  # What one process reads must not change the programs.
            return segment
        if _policy.is_read_at_once(site):
            segment.direct, segment.room = READ, 0
        elif _policy.starts_restless_trace(site):
            segment.direct = "the trace keeps changing"
        return segment

    def _is_place_to_cut(self, segment: Segment, site: CallSite) -> bool:
        """Cut at the rarest site that repeats, so that the next piece is like this one."""
        longest = LONGEST * (4 if self.differentiating else 1)
        if segment.size < longest:
            return False
        if segment.size == longest:
            counts = collections.Counter(segment.trail[::2])
            if counts[self._anchor] < 2:
                repeated = [other for other, count in counts.items() if count > 1]
                self._anchor = min(repeated, key=counts.__getitem__, default=None)
        return site is self._anchor or self._anchor is None or segment.size >= 2 * longest

    def open_segment(self, settings: tuple[Any, ...]) -> Segment:
        self.cut("another trace began")
        segment = self.segment = Segment(self, settings, self.position, LONGEST)
        self.steps.open.append(segment)
        return segment

    def close_segment(self, held: Sequence[Any]) -> None:
        """Hand the segment, which has been launched, to history."""
        segment = self.segment
        assert segment is not None
        self.segment, self.position = None, self.position + segment.size
        TOTALS.ops += segment.size
        LAUNCHED.extend(map(_ref, held))
        segment.operands.clear()
        segment.trace, segment.context = False, None
        budget = (self.budget or DEFAULT_BUDGET) if segment.size and self.remembers else 0
        self.history.keep(segment, tuple([x._slot for x in held]), budget)

    def cut(self, reason: str, site: CallSite | None = None) -> None:
        """Launch the pending trace."""
        if self.segment is None:
            return
        with LOCK:
            if (segment := self.segment) is None:
                return
            site = site or _sites.here()
            held, notice = segment.launch(site) if segment.pattern is None else ([], None)
            if reason is READ:
                self.steps.value_read()
                if segment.size == 1:
                    _policy.note_read_at_once(segment.trail[0])
            TOTALS.count_cut(reason, site)
            self.close_segment(held)
            for x, callback in segment.take_waiting():
                if x._real is not None:
                    callback(x._real)
        if notice:
            _explain.warn(notice, site)

    def read(self) -> None:
        self.cut(READ)

    def barrier(self, reason: str, site: CallSite, ends_cell: bool = False) -> None:
        with LOCK:
            self.cut(reason, site)
            self.steps.barrier(None if ends_cell else site, self.position)
        self._report()

    def _step_ended(self, step: Step) -> None:
        if OBSERVERS and not self.private and step.segments:
            self._ended.append(step)

    def _report(self) -> None:
        if self._ended:
            ended, self._ended = self._ended, []
            with jaxprs.eagerly():
                for step in ended:
                    for observer in list(OBSERVERS):
                        observer(step)
