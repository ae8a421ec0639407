"""The commonest case of recording, written out: an operation seen before extends the segment.

It does what `Session.append` does. A call or a loop more would each add a twentieth to its time.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

from ..._compat import Function, Value, config, tracing
from .._array import LazyArray
from .._state import RUNTIME

_state, _trace_context, _source = tracing.state, config.trace_context, tracing.source
_debug_nans, _debug_infs, _guard = config.debug_nans, config.debug_infs, config.transfer_guard
_traceback, _ref = tracing.traceback_here, weakref.ref
_acquire, _release = RUNTIME.lock.acquire, RUNTIME.lock.release  # Twice as quick as `with`.


def recorder(name: Hashable, reflected: bool, otherwise: Function) -> Function:
    """A function that records the operation `name` on a lazy array and on `y`, unless that is None.

    The operation's key is `(name, x.aval, y.aval or type(y))`. Any other case is handed to
    `otherwise(x, y, traceback)`, so that a line has one site whichever way it is recorded.
    """

    def record(x: LazyArray, y: Value, name: Hashable = name, traceback: object = None) -> Any:
        segment, kind, traceback = x._segment, type(y), traceback or _traceback()
        pending: Any = segment.pending
        if (
            pending is None
            or pending.trace is not _state.trace
            or (now := pending.context).key != _trace_context()
            or _debug_nans.value
            or _debug_infs.value
            or _guard.value
        ):
            return otherwise(x, y, traceback)
        if (kind is float and -3e38 < y < 3e38) or y is None:
            op = now.table.get((name, x.aval, kind))
        else:
            op = (
                kind is LazyArray
                and y._segment is segment
                and now.table.get((name, x.aval, y.aval))
            )
        if not op or op.place:
            return otherwise(x, y, traceback)
        session: Any = segment.session
        try:
            _acquire()
            if (site := session.site.followers.get(traceback)) is None:
                site = session.arrive(traceback)
            else:
                session.site = site
            if segment.size >= pending.room:  # Also after a launch, which leaves no room.
                return session.append(op, _operands(x, y, reflected), None, site)[0]
            handles = pending.handles
            result = LazyArray()
            result.aval = op.outs[0]
            result._segment = segment
            result._slot = slot = len(handles)
            result._real = None
            code: tuple[Any, ...]
            if kind is float:
                (scalars := segment.scalars).append(y)
                other = 1 - 2 * len(scalars)
                code = (op, slot, other, x._slot) if reflected else (op, slot, x._slot, other)
            elif y is None:
                code = op, slot, x._slot
            else:
                code = (op, slot, y._slot, x._slot) if reflected else (op, slot, x._slot, y._slot)
            handles.append(_ref(result))
            if pending.direct:
                pending.run_now(op, _operands(x, y, reflected), code, (result,))
            segment.trail += site, _source.context
            pending.code += code
            segment.size += 1
            return result
        finally:
            _release()

    return record


def _operands(x: Value, y: Value, reflected: bool) -> tuple[Any, ...]:
    return (x,) if y is None else (y, x) if reflected else (x, y)
