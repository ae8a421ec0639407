"""Recording: one `lazy()` block or notebook cell, on one thread."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs, tracing
from . import _explain, _ops, _sites
from ._array import LazyArray, force
from ._history import DEFAULT_BUDGET, HISTORY, History
from ._metrics import TOTALS
from ._ops import Op
from ._pattern import Pattern, input_operand
from ._program import copy_arrays
from ._segment import LOCK, Segment
from ._sites import SITES, Site
from ._steps import Step, Steps
from ._variables import Variables

LONGEST = 4096  # Operations after which a trace is cut where its loop comes round again.
MOST_HOST_BYTES = 256 << 20  # Of NumPy data that a pending trace may hold.
_MOST_SCANS = 3  # Searches of the user's variables that one site may cause.
_SMALL_INTS = range(-(2**31), 2**31)
_FLOAT32_MAX = 3.4e38

_new_array = object.__new__
_ref = weakref.ref
_traceback = tracing.traceback_here
_source = tracing.source
_UNSEEN: Any = object()

SESSIONS: set[Session] = set()  # Those that are recording, on any thread.
LAUNCHED: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=1 << 14)
OBSERVERS: list[Callable[[Step], None]] = []


class Session:
    """The pending trace, and the decisions about where to cut it."""

    def __init__(self, history: History, budget: int, entry: Site, observed: bool = True) -> None:
        self.history, self.budget, self.entry = history, budget, entry
        self.token = object()
        self.segment: Segment | None = None
        self.position = 0  # Operations in the segments before the pending one.
        self.latest: Pattern | None = None
        self.differentiating = 0
        self.steps = Steps(entry, self._step_ended)
        self._observed = observed
        self._site: Site | None = None
        self._anchor: Site | None = None
        self._ended: list[Step] = []

    @property
    def recorded(self) -> int:
        return self.position + (self.segment.size if self.segment else 0)

    def record(self, op: Op, args: Sequence[Any], detail: Any = None) -> list[Any] | None:
        """Add an operation to the pending trace. None means that it must be run as it is."""
        traceback = _traceback()
        site = SITES.get(traceback) or _sites.site_of(traceback)
        with LOCK:
            if not self.differentiating:
                if site.moves.get(self._site, _UNSEEN) is not None:
                    self.visit(site)
                self._site = site
            segment = self.segment
            if segment is None or segment.settings is not op.settings or segment.size >= LONGEST:
                segment = self._make_room(op, site)
            handles, operands = segment.handles, []
            for x in args:
                kind = type(x)
                if kind is LazyArray and x._segment is segment:
                    operands.append(x._slot)
                elif kind is float and -_FLOAT32_MAX < x < _FLOAT32_MAX:
                    segment.scalars.append(x)
                    operands.append(1 - 2 * len(segment.scalars))
                else:
                    operands.append(self._admit(segment, x, op.ins[len(operands)], site))
            first, results = len(handles), []
            if (segment.places or op.place) and not _place(segment, op, operands, first):
                return None
            for aval in op.outs:
                x = _new_array(LazyArray)
                x.aval, x._segment, x._slot, x._real = aval, segment, len(handles), None
                handles.append(_ref(x))
                results.append(x)
            # No call comes between these lines, so an interrupt cannot either.
            segment.trail += site, detail or _source.context
            segment.code += op, first, *operands
            segment.size += 1
            return results

    def visit(self, site: Site) -> None:
        """Follow the user's loops to `site`, and cut the trace if a step has ended."""
        with LOCK:
            move = site.moves.get(self._site, _UNSEEN)
            if move is _UNSEEN:
                move = site.move_from(self._site)
            self._site = site
            if move is not None:
                pending = self.segment.size if self.segment else 0
                if self.steps.move(site, move[0], self.position + pending, pending) or self._ended:
                    self.cut("a step of a loop ended", site)
                    self._report()

    def _make_room(self, op: Op, site: Site) -> Segment:
        if (segment := self.segment) is not None:
            if segment.settings is not op.settings:
                self.cut("a JAX setting changed", site)
            elif self._is_place_to_cut(segment, site):
                self.cut("the trace grew too long", site)
            else:
                return segment
        segment = self.segment = Segment(self, op.settings, self.position)
        self.steps.open.append(segment)
        return segment

    def _is_place_to_cut(self, segment: Segment, site: Site) -> bool:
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

    def _admit(self, segment: Segment, x: Any, aval: Any, site: Site) -> int:
        """The operand for a value from outside the pending trace."""
        if type(x) is LazyArray:
            value, link = x._real if x._real is not None else force(x), (x._segment, x._slot)
        elif isinstance(x, jax.Array):
            value, link = x, None
        elif not aval.shape:
            small = type(x) is int and x in _SMALL_INTS and aval.dtype.itemsize >= 4
            segment.scalars.append(x if small else np.array(x, aval.dtype))
            return 1 - 2 * len(segment.scalars)
        else:
            return self._snapshot(segment, x, aval, site)
        if (operand := segment.operands.get(id(value))) is not None:
            return operand
        if isinstance(value, tracing.Tracer):
            raise tracing.escaped_tracer_error(value)
        if value.is_deleted():
            raise RuntimeError(f"Array has been deleted with shape={aval.str_short()}.")
        operand = self._add_input(segment, x, value, link, site)
        if value.committed:
            sharding = value.sharding
            segment.shardings.append((operand, sharding))
            segment.places[operand] = place_of(sharding)
        segment.operands[id(value)] = operand
        return operand

    def _snapshot(self, segment: Segment, x: Any, aval: Any, site: Site) -> int:
        copy = np.array(x, aval.dtype, order="C")
        if (
            operand := segment.operands.get(key := ~hash((copy.shape, copy.flat[:1].tobytes())))
        ) is not None:
            earlier = segment.inputs[-operand // 2 - 1]
            alike = earlier.shape == copy.shape and earlier.dtype == copy.dtype
            if alike and np.array_equal(earlier.view(np.uint8), copy.view(np.uint8)):
                return operand
        segment.host_bytes += copy.nbytes
        operand = segment.operands[key] = self._add_input(segment, x, copy, None, site)
        return operand

    def _add_input(self, segment: Segment, x: Any, value: Any, link: Any, site: Site) -> int:
        index = len(segment.inputs)
        name = site.variables.get(index, _UNSEEN)
        if name is _UNSEEN:
            name = site.variables[index] = self._variable(segment, x, site)
        segment.inputs += (value,)
        segment.links += (link,)
        segment.names += (name,)
        return input_operand(index)

    def _variable(self, segment: Segment, x: Any, site: Site) -> str | None:
        name = segment.variables and segment.variables.name_of(x)
        if name is None and site.scans < _MOST_SCANS:
            site.scans += 1
            segment.variables = Variables(_sites.shared_depth(self.entry, site))
            name = segment.variables.name_of(x)
        return name

    def relieve(self, host_bytes: int = 0) -> None:
        """Cut the trace if it holds too much data from the host."""
        if (segment := self.segment) is not None:
            segment.host_bytes += host_bytes
            if segment.host_bytes > MOST_HOST_BYTES:
                self.cut("the trace held too much host data")

    def cut(self, reason: str, site: Site | None = None) -> None:
        """Launch the pending trace."""
        with LOCK:
            if (segment := self.segment) is None:
                return
            site = site or _sites.here()
            held, notice = segment.launch(site)
            self.segment, self.position = None, self.position + segment.size
            if not segment.size:
                return
            if reason == "a value was read":
                self.steps.value_read()
            TOTALS.ops += segment.size
            TOTALS.count_cut(reason, site)
            self._keep(segment, held)
            waiting, segment.waiting = segment.waiting, []
            for x, callback in waiting:
                if x._real is not None:
                    callback(x._real)
        if notice:
            _explain.warn(notice, site)

    def _keep(self, segment: Segment, results: Sequence[Any]) -> None:
        LAUNCHED.extend(map(_ref, results))
        segment.operands.clear()
        segment.variables = None
        budget = self.budget or (DEFAULT_BUDGET if OBSERVERS else 0)  # They read each step back.
        self.history.keep(segment, tuple([x._slot for x in results]), budget)

    def dispatch(self, primitive: Any, args: Sequence[Any], params: Any) -> list[Any]:
        """Run a primitive at once, as eager JAX would, and remember the call."""
        site = _sites.here()
        if not self.differentiating:
            self.visit(site)
            if primitive.name == "jit" and _ops.is_users(params):
                self.steps.heavy_work()
        self.cut(f"`{params.get('name') or primitive.name}` runs as it is", site)
        values = list(map(force, args))
        avals = tuple(map(jaxprs.typeof, values))
        inputs = self._snapshots(values, avals, _ops.donated(primitive, params))
        results: Any = None
        try:
            results = tracing.run_now(primitive, values, params)
        finally:
            if results is not None or not self._observed:
                op = _ops.dispatched(primitive, params, avals, results or ())
                TOTALS.executions += 1
                results = self._remember(op, args, inputs, results, site)
        return results

    def _snapshots(
        self, values: list[Any], avals: Sequence[Any], donated: Sequence[bool]
    ) -> list[Any]:
        """What history keeps of a call's arguments, which the call may change or delete."""
        given = [x for x, gone in zip(values, donated) if gone and isinstance(x, jax.Array)]
        copies = before_delete(given, always=bool(self.budget)) if given else {}
        if not self.budget:
            return values
        kept = []
        for x, aval in zip(values, avals):
            if type(x) is tracing.RealArray:
                x = copies.get(id(x), x)
            elif tracing.is_ref(x):
                with jaxprs.eagerly():
                    x = jax.new_ref(x[...])
            elif tracing.is_array_type(aval):
                x = copies.get(id(x), x) if isinstance(x, jax.Array) else np.array(x, aval.dtype)
            kept.append(x)
        return kept

    def _remember(
        self, op: Op, args: Sequence[Any], inputs: list[Any], results: Any, site: Site
    ) -> list[Any]:
        with LOCK:
            self.cut("a callback used JAX", site)
            segment = Segment(self, op.settings, self.position)
            operands = []
            for x, value in zip(args, inputs):
                if isinstance(x, int | float | complex):
                    segment.scalars.append(value)
                    operands.append(1 - 2 * len(segment.scalars))
                else:
                    link = (x._segment, x._slot) if type(x) is LazyArray else None
                    operands.append(self._add_input(segment, x, value, link, site))
            code = [op, 0, *operands]
            if op.pattern is None or op.pattern.instructions[0].operands != operands:
                op.pattern = Pattern(code)
            segment.pattern, segment.size = op.pattern, 1
            segment.trail += site, _source.context
            wrapped = []
            for slot, value in enumerate(results or ()):
                if isinstance(value, jax.Array) and type(value) is not LazyArray:
                    x = _new_array(LazyArray)
                    x.aval, x._segment, x._slot, x._real = value.aval, segment, slot, value
                    value = x
                wrapped.append(value)
            if results and op.contents.effectful and not any(map(tracing.is_ref, results)):
                segment.stored = results
            self.position += 1
            TOTALS.ops += 1
            self.steps.open.append(segment)
            self._keep(segment, [x for x in wrapped if type(x) is LazyArray])
            return wrapped

    def barrier(self, reason: str, site: Site, ends_cell: bool = False) -> None:
        with LOCK:
            self.cut(reason, site)
            self.steps.barrier(None if ends_cell else site, self.position)
        self._report()

    def _step_ended(self, step: Step) -> None:
        if OBSERVERS and self._observed and step.segments:
            self._ended.append(step)

    def _report(self) -> None:
        if self._ended:
            ended, self._ended = self._ended, []
            with jaxprs.eagerly():
                for step in ended:
                    for observer in list(OBSERVERS):
                        observer(step)


def place_of(sharding: Any) -> Any:
    """A device for an array that is simply on one, and otherwise a tuple of devices."""
    devices = tuple(sharding._device_assignment)
    return devices[0] if type(sharding) is tracing.OneDevice else devices


def _place(segment: Segment, op: Op, operands: Sequence[int], first: int) -> bool:
    """Note where an operation's results go. False if its operands' devices conflict."""
    places, place = segment.places, op.place
    for operand in operands:
        if (other := places.get(operand)) is not None:
            if place is not None and other != place:
                return False
            place = other
    if place is not None:
        for slot in range(first, first + len(op.outs)):
            places[slot] = place
    return True


def before_delete(arrays: Sequence[Any], always: bool = False) -> dict[int, Any]:
    """Run the pending work that reads these arrays, and give history copies of them, by `id`."""
    arrays = [force(x) for x in arrays]
    with LOCK:
        for session in list(SESSIONS):
            if session.segment and any(id(x) in session.segment.operands for x in arrays):
                session.cut("an input was deleted or donated")
        if not always:
            return {}
        copies = dict(zip(map(id, arrays), copy_arrays(arrays)))
        for history in {HISTORY, *(session.history for session in SESSIONS)}:
            history.replace(copies)
        return copies
