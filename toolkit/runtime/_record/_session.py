"""Recording: one `lazy()` block or notebook cell, on one thread."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._cache import Cache
from ..._compat import Value, config, jaxprs, tracing
from ..._source import CallStack, Seen
from ..._values import is_inexact
from .. import _compile
from .._array import LazyArray, address, lazy_array, link_to, note_read
from .._call_sites import CallSite
from .._log import Birth, Budgets, Kept, Wiring
from .._op import Op
from .._segment import SHIFT, Segment
from .._state import RUNTIME
from ._cuts import Cuts
from ._input_names import InputNames
from ._inputs import admit, place_results
from ._pending import PendingSegment

LONGEST = 4096  # Operations after which a segment is cut where its loop comes round again.
READ = "a value was read"

_ref, _traceback, _source = weakref.ref, tracing.traceback_here, tracing.source
_lock, _sites = RUNTIME.lock, RUNTIME.sites
_UNSEEN: Any = object()


class Session:
    """The pending segment, and the decisions about where to cut it."""

    def __init__(self, budgets: Budgets, entry: CallSite, private: bool) -> None:
        self.budgets, self.entry = budgets, entry
        self.log_budgets = budgets if budgets.host else Budgets()  # Observers need the log anyway.
        self.private = private  # It records one call for the debugger.
        self.segments: list[Segment] = []  # If so, all that it has launched, in place of the log.
        # Their inputs that were deleted and the copies of those, by the array's `id`.
        self.copies: dict[int, tuple[Value, Value]] = {}
        self.uploads: list[int] = []  # If so, the positions at which NumPy's floats came in.
        # If so, the arrays that nothing in the call can have gone into unseen, by `id`.
        self.independent: dict[int, weakref.ref[Value]] = {}
        # If so, it also gives the JAX array that stands for some NumPy data, or else None.
        self.shadow_of: Callable[[Value], Value] = lambda data: None
        self.token = object()
        self.trace: object = False  # The trace of JAX's that records into it.
        self.pending: PendingSegment | None = None
        self.position = 0  # Operations in the segments before the pending one.
        self.differentiating = 0
        # For the tape: each array that was deleted meanwhile and its copy, by the array's `id`.
        self.rescued: dict[int, tuple[Value, Value]] = {}
        self.cuts = Cuts(entry)
        self.jit_calls = Cache[int, Any](64)  # What speeds up each jitted function's next call.
        self.names = InputNames(entry)
        self.site: CallSite | None = None  # Of the latest operation.
        self._anchor: CallSite | None = None
        self._read_calls: set[CallStack] = set()  # Jitted calls whose results were read at once.

    @property
    def pending_segment(self) -> Segment | None:
        return self.pending.segment if self.pending else None

    @property
    def pending_size(self) -> int:
        return self.pending.segment.size if self.pending else 0

    @property
    def recorded(self) -> int:
        return self.position + self.pending_size

    @property
    def logs(self) -> bool:
        """Whether its segments go to the step log, from which observers read each step back."""
        return bool(self.budgets.host or RUNTIME.observers) and not self.private

    def note_upload(self, array: Value) -> None:
        """Note an array that was made from numbers that Python had."""
        if not self.private:
            self.note_births([array])
        elif is_inexact(array.dtype):
            self.uploads.append(self.recorded)
            self.independent[id(array)] = weakref.ref(array)

    def note_births(self, arrays: Sequence[Value], sources: Sequence[Value] = ()) -> None:
        """Note arrays that were made from `sources` just now, though by no recorded operation."""
        known = sources and [at for at in map(address, sources) if isinstance(at, int)]
        birth = Birth((RUNTIME.log.end << SHIFT) + self.pending_size, known)
        for array in arrays:
            if type(array) is tracing.RealArray:
                array._birth = birth

    def note_unrecorded_call(self, arguments: Sequence[Value], results: Sequence[Value]) -> None:
        """Note a call that ran out of sight, as a function compiled ahead of time does."""
        if self.logs:
            for link in filter(None, map(link_to, arguments)):
                note_read(link)
            self.note_births(results, arguments)

    def is_independent(self, x: Value) -> bool:
        return id(x) in self.independent and self.independent[id(x)]() is x

    def record(
        self, op: Op, args: Sequence[Value], detail: object = None, traceback: object = None
    ) -> list[Value] | None:
        """Add an operation to the pending segment. None means that it must be run as it is."""
        with _lock:
            return self.append(op, args, detail, self.arrive(traceback or _traceback()))

    def arrive(self, traceback: object) -> CallSite:
        """Follow the program to the site of its next operation."""
        site = _sites.get(traceback) or _sites.of(traceback)
        if not self.differentiating:
            move = site.moves.get(self.site, _UNSEEN)
            if move is not None and move is not self.cuts.idle:
                self.visit(site)
            self.site = site
        return site

    def append(self, op: Op, args: Sequence[Value], detail: object, site: CallSite) -> Any:
        """The rest of `record`, for a caller that holds the lock. Common cases are written out."""
        if (
            (pending := self.pending) is None
            or (segment := pending.segment).settings is not op.settings
            or segment.size >= pending.room
        ):
            segment = (pending := self._make_room(op, site)).segment
        handles = pending.handles
        slot = len(handles)
        code: list[Any] = [op, slot]
        for x in args:
            if type(x) is LazyArray and x._segment is segment:
                code.append(x._slot)
            elif type(x) is float and -3e38 < x < 3e38:
                segment.scalars.append(x)
                code.append(1 - 2 * len(segment.scalars))
            else:
                code.append(admit(pending, self.names, x, op.ins[len(code) - 2], site))
        if op.place or segment.places:
            pending.trace = False
            if not place_results(segment, op, code[2:], slot):
                return None
        results = []
        for aval in op.outs:
            results.append(x := lazy_array(aval, segment, len(handles)))
            handles.append(_ref(x))
        if pending.direct:
            pending.run_now(op, args, code, results)
        # No call comes between these lines, so an interrupt cannot either.
        segment.trail += site, detail or _source.context
        pending.code += code
        segment.size += 1
        return results

    def visit(self, site: CallSite) -> None:
        """Follow the user's loops to `site`, and cut the segment where one of them turns."""
        move, self.site = site.move_from(self.site), site
        if move is not None:
            with _lock:
                size = self.pending.segment.size if self.pending else 0
                repeated = move[0] if isinstance(move, tuple) else move
                if self.cuts.move(site, repeated, self.position + size, size):
                    if self.pending and repeated and not self.cuts.is_heavy(repeated):
                        self.pending.segment.is_partial = True
                    self.cut("a step of a loop ended", site)
                    self.report()
                elif (
                    repeated and self.pending and self.pending.carriers and self.cuts.may_be_steps()
                ):
                    self.pending.note_carried(site)

    def begin_gradient(self, site: CallSite) -> None:
        """In a loop's first turn, the state may still be pending, and must be named now."""
        self.visit(site)
        if self.cuts.heavy_work() and (pending := self.pending) and self.logs:
            variables = Seen()
            for slot, handle in enumerate(pending.handles):
                x = handle()
                if x is not None and (holder := self.names.find(x, site, ~slot, variables)):
                    pending.segment.carried.setdefault(slot, holder)

    def would_fuse_call(self, site: CallSite) -> bool:
        """Whether a short jitted function had better join the pending segment than run as it is.

        There is no gain if a loop's turn is about to end the segment, or if a read will.
        """
        if self.pending is None or self.differentiating:
            return self.pending is not None
        move = site.move_from(self.site)
        turned = move[0] if isinstance(move, tuple) else move
        return not (site.caller in self._read_calls or self.cuts.is_heavy(turned))

    def _make_room(self, op: Op, site: CallSite) -> PendingSegment:
        if (pending := self.pending) is not None:
            if not (reason := self._reason_to_cut(pending, op, site)):
                return pending
            self.cut(reason, site)
        pending = self.pending = PendingSegment(self.open_segment(op.settings), LONGEST)
        if (now := RUNTIME.contexts.current()) is not None and now.settings is op.settings:
            pending.trace, pending.context = self.trace, now
        if tracing.is_distributed():  # What one process reads must not change the programs.
            return pending
        if _compile.is_read_at_once(site):
            pending.direct, pending.room = READ, 0
        elif _compile.keeps_changing(site):
            pending.direct = "the segment keeps changing"
        return pending

    def _reason_to_cut(self, pending: PendingSegment, op: Op, site: CallSite) -> str | None:
        segment = pending.segment
        if segment.pattern is not None:
            return "a cut was interrupted"
        if segment.settings is not op.settings:
            return "a JAX setting changed"
        if pending.holds_too_much():
            return "the segment kept too much data alive"
        if pending.direct:
            goes_on = segment.size < LONGEST and pending.direct == READ
            return None if goes_on and _compile.is_read_at_once(site) else pending.direct
        if self._is_place_to_cut(segment, site):
            segment.is_partial = not self.differentiating
            return "the segment grew too long"
        pending.room = LONGEST
        return None

    def _is_place_to_cut(self, segment: Segment, site: CallSite) -> bool:
        """Cut at the rarest site that repeats, so that the next segment is like this one."""
        longest = LONGEST * (4 if self.differentiating else 1)
        if segment.size < longest:
            return False
        if segment.size == longest:
            counts = collections.Counter(segment.trail[::2])
            if counts[self._anchor] < 2:
                repeated = [other for other, count in counts.items() if count > 1]
                self._anchor = min(repeated, key=counts.__getitem__, default=None)
        return site is self._anchor or self._anchor is None or segment.size >= 2 * longest

    def open_segment(self, settings: config.Settings) -> Segment:
        self.cut("another segment began")
        RUNTIME.untagged.flush()  # The user may have dropped them, to make room for what follows.
        return Segment(self, settings, self.position)

    def keep_inputs(
        self, inputs: Sequence[Value], links: Sequence[object], needed: frozenset[int] | None = None
    ) -> list[Kept | int]:
        """Have the step log keep what it cannot compute of a segment's inputs."""
        log = RUNTIME.log
        if log.is_due() or log.store.budgets is not self.log_budgets:
            log.store.budgets = self.log_budgets
            # A checkpoint under `grad` would have the activations.
            made = (x for x, link in zip(inputs, links) if link)
            log.tend(None if self.differentiating else sum(map(_nbytes, made)))
        return log.take(inputs, links, needed)

    def close_segment(
        self, segment: Segment, results: dict[int, Value], taken: Sequence[Kept | int] | None
    ) -> Wiring | None:
        """Hand a segment that has been launched to the step log, with its `results` by slot."""
        is_new = taken is not None and not segment.base  # An interrupt may have come after this.
        wiring = RUNTIME.log.append(segment, taken or (), results) if is_new else None
        self.pending, segment.pending, self.position = None, None, self.position + segment.size
        RUNTIME.totals.ops += segment.size
        if self.private:
            self.segments.append(segment)
            return None
        if wiring and RUNTIME.latest.maxlen:
            dtypes = (getattr(x, "dtype", None) for x in results.values())
            if any(map(is_inexact, dtypes)):
                RUNTIME.latest.append((segment.base, results))
        segment.release()
        return wiring

    def cut(self, reason: str, site: CallSite | None = None) -> None:
        """Launch the pending segment."""
        if self.pending is None:
            return
        with _lock:
            if (pending := self.pending) is None:
                return
            site, segment = site or _sites.here(), pending.segment
            held, notice = pending.launch(site)
            if reason is READ and segment.size == 1:
                _compile.note_read_at_once(segment.trail[0])
            elif reason is READ and segment.size and segment.instructions[-1].op.users_jit:
                self._read_calls.add(segment.trail[-2].caller)
            RUNTIME.totals.count_cut(reason, site)
            RUNTIME.launched.extend(map(_ref, held))
            results, taken = {x._slot: x._real for x in held}, None
            if segment.size and self.logs:
                assert segment.pattern
                everything = segment.size == 1 or pending.direct or RUNTIME.observers
                # A program that is reused may compute more than is held, and a replay runs it all.
                made = tuple(segment.program.outputs if segment.program else results)
                needed = None if everything else segment.pattern.inputs_behind(made)
                taken = self.keep_inputs(segment.inputs, segment.links, needed)
            self.close_segment(segment, results, taken)
            for x, callback in pending.waiting:
                if x._real is not None:
                    callback(x._real)
        if notice and not RUNTIME.recompiles.will_warn_near(site):
            _compile.warn_of_recompiles(notice, site)

    def read(self) -> None:
        self.cut(READ)

    def launch_overdue(self) -> None:
        if not self.differentiating:
            self.cut("a logged value had waited too long")

    def launch_readers_of(self, arrays: Sequence[Value]) -> None:
        if (pending := self.pending) and any(id(x) in pending.operands for x in arrays):
            self.cut("an input was deleted or donated")

    def keep_copies(self, arrays: Sequence[Value], copies: Mapping[int, Value]) -> None:
        """Take copies, by `id`, in the place of arrays that are about to be deleted."""
        pairs = {id(x): (x, copies[id(x)]) for x in arrays if id(x) in copies}
        if self.differentiating:
            self.rescued |= pairs
        if self.private:
            self.copies |= pairs

    def barrier(self, site: CallSite) -> None:
        with _lock:
            self.cut("barrier", site)
            self.cuts.barrier(site)
            if self.logs:
                site.entry = self.entry
                RUNTIME.log.note_barrier(site)
        self.report()

    def finish(self, reason: str) -> None:
        """The block has ended."""
        with _lock:
            self.cut(reason, self.entry)
            self.jit_calls.clear()
            RUNTIME.untagged.flush()
            if self.logs:
                RUNTIME.log.note_barrier(self.entry)
                RUNTIME.log.sweep(everywhere=True)
                RUNTIME.log.tend(None)
        self.report(ended=True)

    def report(self, ended: bool = False) -> None:
        if RUNTIME.observers and not (self.private or self.differentiating):
            with jaxprs.eagerly():
                for observer in list(RUNTIME.observers):
                    observer(ended)


def _nbytes(array: Value) -> int:
    return array.size * array.dtype.itemsize
