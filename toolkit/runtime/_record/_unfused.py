"""Calls that run as they are, such as users' jitted steps, callbacks and writes to refs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ..._compat import Aval, Jaxpr, Params, Primitive, Value, config, jaxprs, tracing
from ..._values import snapshot
from .._array import LazyArray, force_all, lazy_array
from .._call_sites import CallSite
from .._history import Part, copies_of
from .._instructions import Pattern
from .._op import Op
from .._segment import Shown
from .._state import RUNTIME
from .._structure import contents, is_users, with_snapshots
from . import _inputs, _interning
from ._inputs import NUMBERS
from ._session import Session

_PLAIN = {LazyArray, tracing.RealArray}
_FIXED = {tracing.RealArray, Part}
_ON_HOST = np.ndarray, np.generic, *NUMBERS


class _UnfusedCall:
    """What follows from a primitive and its parameters alone."""

    def __init__(self, primitive: Primitive, params: Params) -> None:
        self.primitive, self.params = primitive, params
        self.reason = f"`{params.get('name') or primitive.name}` runs as it is"
        self.users_jit = primitive.name == "jit" and is_users(params)
        self.fusable = self.users_jit and _interning.can_inline(params)
        self.donated = jaxprs.donated(primitive, params)
        constants = getattr(jaxprs.call_body(primitive.name, params), "consts", ())
        self.captured = [x for x in constants if isinstance(x, jax.Array | jax.Ref)]


class _UnfusedOp(Op):
    """A call that ran as it is. Only history keeps it, and its jaxpr, alive."""

    params: Params  # Kept alive, since the key that finds this holds `id`s from it.
    call: _UnfusedCall | None = None
    pattern: Pattern | None = None


def _op_of(
    call: _UnfusedCall, avals: tuple[Aval, ...], results: Sequence[Value] = ()
) -> _UnfusedOp:
    primitive, params = call.primitive, call.params
    now = RUNTIME.contexts.of(config.trace_context())
    key = primitive, avals, *[(k, _identity(v)) for k, v in params.items()]
    if not isinstance(op := now.unfused.get(key), _UnfusedOp):
        outs, effects = _interning.result_types(primitive, params, avals)
        outs = outs or list(map(jaxprs.typeof, results))
        jaxpr = tracing.one_equation(primitive, with_snapshots(params), avals, outs, effects)
        op = now.unfused[key] = _UnfusedOp(jaxpr, contents(jaxpr), now.settings)
        op.params = params
    return op


def _identity(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def dispatch(
    session: Session, primitive: Primitive, args: Sequence[Value], params: Params
) -> list[Value]:
    """Run a primitive at once, as eager JAX would, and remember the call."""
    return _run(session, _UnfusedCall(primitive, params), None, args, RUNTIME.sites.here())


def repeat_jit_call(trace: Any, args: Sequence[Value], params: Params) -> list[Value] | None:
    """`dispatch` for a user's jitted function, without the work that its last call has done.

    JAX keeps one `params` for each signature of a function, so its identity tells the types too.
    """
    session, now = trace.session, _interning.context()
    op: Any = now and now.unfused.get(id(params))
    if now is None or not (op or is_users(params)):
        return None
    call = op.call if op else _UnfusedCall(tracing.jit_primitive, params)
    if call.fusable and session.pending is not None:
        return None
    if not _PLAIN.issuperset(map(type, args)):
        if not all(type(x) in _PLAIN or isinstance(x, _ON_HOST) for x in args):
            return None
        args = [x if type(x) in _PLAIN else tracing.canonical(x) for x in args]
    if op is None:
        if tracing.is_high(call.primitive, args, params):
            return None
        op = _op_of(call, tuple(map(jaxprs.typeof, args)))
        if op.call is None:  # It holds `params`, whose `id` is therefore not used again.
            op.call, now.unfused[id(params)] = call, op
    return _run(session, call, op, args, RUNTIME.sites.here())


def _run(
    session: Session,
    call: _UnfusedCall,
    op: _UnfusedOp | None,
    args: Sequence[Value],
    site: CallSite,
) -> list[Value]:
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
    inputs = [*inputs, *force_all(call.captured)]  # History holds those too, so they count.
    if session.remembers:
        inputs = [x if type(x) in _FIXED else snapshot(x, canonical=True) for x in inputs]
    try:
        results = tracing.run_now(call.primitive, values, call.params, checked=op is not None)
    except Exception:
        if session.private:  # The debugger opens the call that failed.
            op = op or _op_of(call, avals)
            _remember(session, call, op, args, inputs, (), site)
        raise
    RUNTIME.totals.executions += 1
    op = op or _op_of(call, avals, results)
    return _remember(session, call, op, args, inputs, results, site)


def _remember(
    session: Session,
    call: _UnfusedCall,
    op: _UnfusedOp,
    args: Sequence[Value],
    inputs: Sequence[Value],
    results: Sequence[Value],
    site: CallSite,
) -> list[Value]:
    with RUNTIME.lock:
        segment = session.open_segment(op.settings)
        operands = _inputs.add_arguments(
            segment, session.names, [*args, *call.captured], inputs, site
        )
        del operands[len(args) :]
        if op.pattern is None or op.pattern.instructions[0].operands != operands:
            op.pattern = Pattern([op, 0, *operands])
        segment.trail += site, _detail(call, op, inputs[len(args) :])
        segment.pattern, segment.size = op.pattern, 1
        if results and op.contents.effectful and not any(map(tracing.is_ref, results)):
            segment.stored = results
        wrapped, held = force_all(results), []
        for slot, value in enumerate(wrapped):
            if type(value) is tracing.RealArray or isinstance(value, jax.Array):
                x = wrapped[slot] = lazy_array(value.aval, segment, slot, value)
                held.append(x)
        if results and getattr(results[0], "committed", False):
            segment.places[0] = tracing.devices_of(results[0].sharding)
            for x in held if isinstance(segment.places[0], tuple) else ():
                x.aval = jaxprs.typeof(x._real)  # It names the mesh.
        session.close_segment(segment, held, direct=True)
        return wrapped


def _detail(call: _UnfusedCall, op: Op, snapshots: Sequence[Value]) -> object:
    """A graph must show the refs that a function captured as they were before the call."""
    before = {id(x): old for x, old in zip(call.captured, snapshots) if isinstance(x, jax.Ref)}
    if not before:
        return tracing.source.context

    def jaxpr() -> Jaxpr:
        params = {"jaxpr": op.jaxpr}
        return jaxprs.map_constants(lambda x: before.get(id(x), x), params, {})["jaxpr"]

    return Shown(tracing.source.context, jaxpr)


def before_delete(arrays: Sequence[Value], copy: bool = False) -> dict[int, Value]:
    """Run the pending work that reads these arrays. With `copy`, give history copies, by `id`."""
    arrays = force_all([x for x in arrays if type(x) in _PLAIN or isinstance(x, jax.Array)])
    with RUNTIME.lock:
        sessions = list(RUNTIME.sessions)
        for session in sessions:
            session.launch_readers_of(arrays)
        taping = any(session.differentiating for session in sessions)
        copies = copy_arrays(arrays) if copy or taping else {}
        RUNTIME.history.replace(copies)
        for session in sessions:
            if session.differentiating or session.history is not RUNTIME.history:
                session.keep_copies(arrays, copies)
        return copies


def copy_arrays(arrays: Sequence[Value]) -> dict[int, Value]:
    """Copies in new memory, by the `id` of their originals. `whole` gives each as an array."""
    return copies_of(arrays, RUNTIME.totals)
