"""The buffer into which a segment is recorded, and its launch."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from ..._compat import Value, config, tracing
from ..._source import Holder, Seen
from .. import _call_sites, _compile
from .._array import LazyArray
from .._call_sites import CallSite
from .._compile import Failure, run_alone
from .._contexts import Context
from .._instructions import Pattern
from .._op import Op
from .._segment import Segment
from .._state import RUNTIME

MOST_ORPHANED_BYTES = 256 << 20  # Of the inputs that only a pending segment keeps alive.

_state, _set_trace, _EAGER = tracing.state, tracing.state.set_trace, tracing.eval_trace
_NO_CONTEXT = Context((), ())


class PendingSegment:
    """What recording needs besides the `Segment` itself. It is dropped at the launch."""

    direct: str | None = None  # Why its operations run as they are recorded, if they do.
    # Under this trace of JAX's and in this context, `_quick` may extend it.
    trace: object = False
    context = _NO_CONTEXT
    _unchecked_bytes = 0  # Of the inputs that came since `holds_too_much` last looked.

    def __init__(self, segment: Segment, room: int) -> None:
        self.segment, segment.pending = segment, self
        self.room = room  # Past this size, each operation asks whether to cut.
        self.code: list[Any] = []  # Each operation, its first slot, and its operands.
        self.handles: list[weakref.ref[LazyArray]] = []  # By slot.
        self.operands: dict[Hashable, int] = {}  # An array's by its `id`, NumPy's by its data.
        self.shardings: list[tuple[int, jax.sharding.Sharding]] = []
        self.waiting: list[tuple[Any, Callable[[Value], None]]] = []
        self.carriers: list[Holder] = []  # What held an input, and may be the state of a loop.
        self.reads: dict[CallSite, int] = {}  # How many inputs each site has read, less one.
        self.statics: dict[CallSite, int] = {}  # The same for static numbers.

    def note_bytes(self, nbytes: int) -> None:
        """Count a new input. Past the limit, the next operation asks whether to cut."""
        self._unchecked_bytes += nbytes
        if self._unchecked_bytes > MOST_ORPHANED_BYTES:
            self.room = 0

    def holds_too_much(self) -> bool:
        """Whether it keeps alive too much that eager JAX would have freed, such as old batches."""
        if self._unchecked_bytes > MOST_ORPHANED_BYTES:
            inputs = self.segment.inputs
            unheld, *counts = map(sys.getrefcount, [object(), *inputs])
            orphans = (x for x, count in zip(inputs, counts) if count <= unheld + 1)
            self._unchecked_bytes = sum(x.size * x.dtype.itemsize for x in orphans)
        return self._unchecked_bytes > MOST_ORPHANED_BYTES

    def note_carried(self, site: CallSite) -> None:
        """A step begins. See which variables that held an input now hold a result."""
        holders, self.carriers, variables = self.carriers, [], Seen(site.readers)
        for holder in holders:
            if type(x := holder.value(variables)) is LazyArray and x._segment is self.segment:
                self.segment.carried.setdefault(x._slot, holder)
                self.carriers.append(holder)

    def run_now(
        self, op: Op, args: Sequence[Value], code: Sequence[Any], results: Sequence[LazyArray]
    ) -> None:
        """Run an operation as it is recorded, through its own program."""
        segment, previous = self.segment, _state.trace
        executable = None if segment.places else op.programs.get(())
        values, at = [], 2
        _set_trace(_EAGER)
        try:
            for x in args:
                if (operand := code[at]) >= 0:
                    values.append(x._real)
                elif type(x) is float and x and executable:  # The two zeros are equal.
                    values.append(executable.number.get(x, x))
                else:
                    source = segment.scalars if operand & 1 else segment.inputs
                    values.append(source[~operand >> 1])
                at += 1
            if executable:  # Reading a clock would take a tenth of the time.
                values = executable.jitted(*values)
                RUNTIME.totals.executions += 1
            else:
                values = run_alone(op, values, bool(segment.places), RUNTIME.totals)
        finally:
            _set_trace(previous)
        for x in results:
            x._real = values[x._slot - code[1]]

    def launch(self, site: CallSite) -> tuple[list[LazyArray], str | None]:
        """Run the instructions. Returns the results that are held, and any notice for the user.

        Nothing changes until they are on their way, so after an interrupt it is still pending.
        """
        segment, notice = self.segment, None
        held = [x for handle in self.handles if (x := handle()) is not None]
        if segment.pattern is not None:  # They ran, and then the cut was interrupted.
            return [x for x in held if x._slot in segment.pattern.producers], None
        RUNTIME.totals.recording_seconds += time.perf_counter() - segment.began
        pattern = RUNTIME.compiler.pattern_of(self.code, tuple(self.shardings))
        if self.direct:
            pattern.runs += 1
            _compile.note_direct_run(pattern, segment.trail[:1])
        else:
            held = [x for x in held if x._slot in pattern.producers]
            slots = [x._slot for x in held]
            if segment.places:
                slots = (
                    _compile.shared_outputs(pattern, segment.places, jax.process_index()) or slots
                )
            if slots:
                self._fill(held, pattern, slots, site)
                notice = (
                    RUNTIME.compiler.log.notice(segment, pattern, site) if site.misses else None
                )
        segment.pattern, self.room = pattern, 0
        return held, notice

    def _fill(
        self, held: Sequence[LazyArray], pattern: Pattern, slots: list[int], site: CallSite
    ) -> None:
        segment, now = self.segment, RUNTIME.contexts.current()
        unchanged = now is not None and now.settings is segment.settings
        with tracing.using_trace(_EAGER) if unchanged else config.configured(segment.settings):
            values = RUNTIME.compiler.run(segment, pattern, slots, site)
        for x in held:
            if type(value := values[x._slot]) is Failure:
                error = _message(segment, pattern, value), value.error
                segment.errors = {**segment.errors, x._slot: error}
            else:
                x._real = value


def _message(segment: Segment, pattern: Pattern, failure: Failure) -> str:
    at = pattern.producers[failure.slot]
    label, where = (
        pattern.instructions[at].op.label,
        _call_sites.describe(segment.trail[2 * at].line),
    )
    return (
        f"This array depends on `{label}`, which failed when it ran. It was recorded at "
        f"{where}. {type(failure.error).__name__}: {failure.error}"
    )
