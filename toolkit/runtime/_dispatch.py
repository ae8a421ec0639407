"""Calls that run as they are, such as users' jitted steps, callbacks and writes to refs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs, tracing
from . import _inputs, _ops, _sites
from ._array import LazyArray, force, force_all
from ._copies import Part, copy_arrays
from ._history import HISTORY
from ._inputs import NUMBERS
from ._metrics import TOTALS
from ._pattern import Pattern
from ._segment import LOCK
from ._session import SESSIONS, Session

_PLAIN = {LazyArray, tracing.RealArray}
_FIXED = {tracing.RealArray, Part}
_ON_HOST = np.ndarray, np.generic, *NUMBERS


class _Call:
    """What follows from a primitive and its parameters alone."""

    def __init__(self, primitive: Any, params: Any) -> None:
        self.primitive, self.params = primitive, params
        self.reason = f"`{params.get('name') or primitive.name}` runs as it is"
        self.users_jit = primitive.name == "jit" and _ops.is_users(params)
        self.fusable = self.users_jit and _ops.can_inline(params)
        self.donated = _ops.donated(primitive, params)
        constants = getattr(jaxprs.call_body(primitive.name, params), "consts", ())
        self.captured = [x for x in constants if isinstance(x, jax.Array)]


def dispatch(session: Session, primitive: Any, args: Sequence[Any], params: Any) -> list[Any]:
    """Run a primitive at once, as eager JAX would, and remember the call."""
    return _run(session, _Call(primitive, params), None, args, _sites.here())


def repeat(trace: Any, args: Sequence[Any], params: Any) -> list[Any] | None:
    """`dispatch` for a user's jitted function, without the work that its last call has done.

    JAX keeps one `params` for each signature of a function, so its identity tells the types too.
    """
    session, now = trace.session, _ops.context()
    if now is None or not ((op := now.unfused.get(id(params))) or _ops.is_users(params)):
        return None
    call = op.call if op else _Call(tracing.jit_primitive, params)
    if call.fusable and session.segment is not None:
        return None
    if not _PLAIN.issuperset(map(type, args)):
        if not all(type(x) in _PLAIN or isinstance(x, _ON_HOST) for x in args):
            return None
        args = [x if type(x) in _PLAIN else tracing.canonical(x) for x in args]
    if op is None:
        if tracing.is_high(call.primitive, args, params):
            return None
        op = _ops.dispatched(call.primitive, params, tuple(map(jaxprs.typeof, args)), ())
        if op.call is None:  # It holds `params`, whose `id` is therefore not used again.
            op.call, now.unfused[id(params)] = call, op
    return _run(session, call, op, args, _sites.here())


def _run(
    session: Session, call: _Call, op: _ops.Op | None, args: Sequence[Any], site: _sites.CallSite
) -> list[Any]:
    if not session.differentiating:
        session.visit(site)
        if call.users_jit:
            session.steps.heavy_work()
    session.cut(call.reason, site)
    inputs = values = force_all(args)
    avals = () if op else tuple(map(jaxprs.typeof, args))
    if True in call.donated:
        donated = list(itertools.compress(values, call.donated))
        copies = before_delete(donated, copy=session.remembers)
        inputs = [copies.get(id(x), x) for x in values]
    if session.remembers:
        inputs = [x if type(x) in _FIXED else snapshot(x) for x in inputs]
    try:
        results = tracing.run_now(call.primitive, values, call.params, checked=op is not None)
    except Exception:
        if session.private:  # The debugger opens the call that failed.
            op = op or _ops.dispatched(call.primitive, call.params, avals, ())
            _remember(session, call, op, args, inputs, (), site)
        raise
    TOTALS.executions += 1
    op = op or _ops.dispatched(call.primitive, call.params, avals, results)
    return _remember(session, call, op, args, inputs, results, site)


def snapshot(x: Any) -> Any:
    """What history keeps of an argument that the call, or later code, may change."""
    if tracing.is_ref(x):
        with jaxprs.eagerly():
            return jax.new_ref(x[...])
    if isinstance(x, (jax.Array, *NUMBERS)) or not tracing.is_array_type(aval := jaxprs.typeof(x)):
        return force(x)
    return np.array(x, aval.dtype)


def _remember(
    session: Session,
    call: _Call,
    op: _ops.Op,
    args: Sequence[Any],
    inputs: Any,
    results: Any,
    site: _sites.CallSite,
) -> list[Any]:
    with LOCK:
        segment = session.open_segment(op.settings)
        values = [*inputs, *force_all(call.captured)]  # History holds those too, so they count.
        operands = _inputs.add_arguments(segment, [*args, *call.captured], values, site)
        del operands[len(args) :]
        if op.pattern is None or op.pattern.instructions[0].operands != operands:
            op.pattern = Pattern([op, 0, *operands])
        segment.trail += site, tracing.source.context
        segment.pattern, segment.size = op.pattern, 1
        if results and op.contents.effectful and not any(map(tracing.is_ref, results)):
            segment.stored = results
        wrapped, held = force_all(results), []
        for slot, value in enumerate(wrapped):
            if type(value) is tracing.RealArray or isinstance(value, jax.Array):
                x = wrapped[slot] = LazyArray()
                x.aval, x._segment, x._slot, x._real = value.aval, segment, slot, value
                held.append(x)
        if results and getattr(results[0], "committed", False):
            segment.places[0] = _inputs.place_of(results[0].sharding)
            for x in held if isinstance(segment.places[0], tuple) else ():
                x.aval = jaxprs.typeof(x._real)  # It names the mesh.
        session.close_segment(held)
        return wrapped


def before_delete(arrays: Sequence[Any], copy: bool = False) -> dict[int, Any]:
    """Run the pending work that reads these arrays. With `copy`, give history copies, by `id`."""
    arrays = force_all([x for x in arrays if type(x) in _PLAIN or isinstance(x, jax.Array)])
    with LOCK:
        for session in list(SESSIONS):
            if session.segment and any(id(x) in session.segment.operands for x in arrays):
                session.cut("an input was deleted or donated")
        taping = [session for session in SESSIONS if session.differentiating]
        copies = copy_arrays(arrays) if copy or taping else {}
        for session in taping:
            session.rescued |= {id(x): (x, copies[id(x)]) for x in arrays if id(x) in copies}
        for history in {HISTORY, *(session.history for session in SESSIONS)}:
            history.replace(copies)
        return copies
