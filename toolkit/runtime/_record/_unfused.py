"""Calls that run as they are, such as users' jitted steps, callbacks and writes to refs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ..._compat import Aval, Jaxpr, Params, Primitive, Value, config, jaxprs, patches, tracing
from ..._values import snapshot
from .._array import ARRAY_CLASSES, force_all, lazy_array
from .._call_sites import CallSite
from .._copies import copies_of
from .._instructions import Pattern
from .._log import Kept, Wiring
from .._op import Op
from .._segment import Segment, Shown
from .._state import RUNTIME
from .._structure import captured_bytes, contents, is_users, takes_from_outside, with_snapshots
from . import _inputs, _interning
from ._inputs import ON_HOST
from ._repeated_calls import note_call
from ._session import Session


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
    nbytes = 0
    is_stored = False  # Whether a replay, which repeats no effect, would lack some of its results.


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
        op.params, op.users_jit, op.nbytes = params, call.users_jit, captured_bytes(jaxpr)
        op.is_stored = op.contents.effectful and takes_from_outside(jaxpr)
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
    return _run(session, _UnfusedCall(primitive, params), None, args, RUNTIME.sites.here())[0]


def dispatch_jit(trace: Any, jit_call: patches.TracedCall) -> list[Value] | None:
    """`dispatch` for a user's jitted function, without the work that its last call has done.

    JAX keeps one `params` for each signature of a function, so its identity tells the types too.
    """
    session, now = trace.session, _interning.context()
    args, params = jit_call.flat, jit_call.found.params
    op: Any = now and now.unfused.get(id(params))
    if now is None or not (op or is_users(params)):
        return None
    call = op.call if op else _UnfusedCall(tracing.jit_primitive, params)
    site = RUNTIME.sites.here()
    if call.fusable and session.would_fuse_call(site):
        return None
    if not ARRAY_CLASSES.issuperset(map(type, args)):
        if not all(type(x) in ARRAY_CLASSES or isinstance(x, ON_HOST) for x in args):
            return None
        args = [
            x if type(x) in ARRAY_CLASSES or _is_typed(x) else tracing.canonical(x) for x in args
        ]
    if is_new := op is None:
        if tracing.is_high(call.primitive, args, params):
            return None
        op = _op_of(call, tuple(map(jaxprs.typeof, args)))
        if op.call is None:  # It holds `params`, whose `id` is therefore not used again.
            op.call, now.unfused[id(params)] = call, op
    results, wiring = _run(session, call, op, args, site)
    if not (is_new or session.private or session.differentiating or op.contents.effectful):
        note_call(session, jit_call, wiring, call.fusable, call.donated)
    return results


def _is_typed(x: Value) -> bool:
    """JAX's own kind of float. It must stay the object by which `debug` knows an argument."""
    return isinstance(x, float) and type(x) is not float and not isinstance(x, np.generic)


def _run(
    session: Session,
    call: _UnfusedCall,
    op: _UnfusedOp | None,
    args: Sequence[Value],
    site: CallSite,
) -> tuple[list[Value], Wiring | None]:
    if not session.differentiating:
        session.visit(site)
        if call.users_jit:
            session.cuts.heavy_work()
    session.cut(call.reason, site)
    values = force_all(args)
    avals = () if op else tuple(map(jaxprs.typeof, args))
    with RUNTIME.lock:
        segment, taken = session.open_segment(op.settings if op else ()), None
        operands = _inputs.add_arguments(segment, session.names, args, values, site)
        if session.private or session.logs:
            segment.inputs = [_fixed(x, session.private) for x in segment.inputs]
        if session.logs:
            taken = session.keep_inputs(segment.inputs, segment.links)
    refs = {id(x): snapshot(x) for x in call.captured if isinstance(x, jax.Ref)}
    if True in call.donated:
        before_delete(list(itertools.compress(values, call.donated)), copy=session.private)
    try:
        results = tracing.run_now(call.primitive, values, call.params, checked=op is not None)
    except Exception:
        if session.private:  # The debugger opens the call that failed.
            _describe(segment, call, op or _op_of(call, avals), operands, refs, site)
            _close(session, segment, [], None)
        raise
    RUNTIME.totals.executions += 1
    op = op or _op_of(call, avals, results)
    _describe(segment, call, op, operands, refs, site)
    if results and op.is_stored and not any(map(tracing.is_ref, results)):
        segment.stored = force_all(results)
    closed = _close(session, segment, force_all(results), taken)
    if call.users_jit:
        session.report()
    return closed


def _fixed(x: Value, private: bool) -> Value:
    """An input that no later write changes. The step log makes its own copy of a ref."""
    is_fixed = type(x) is tracing.RealArray or (isinstance(x, jax.Ref) and not private)
    return x if is_fixed else snapshot(x, canonical=True)


def _describe(
    segment: Segment,
    call: _UnfusedCall,
    op: _UnfusedOp,
    operands: list[int],
    refs: dict[int, Value],
    site: CallSite,
) -> None:
    if op.pattern is None or op.pattern.instructions[0].operands != operands:
        op.pattern = Pattern([op, 0, *operands])
    segment.trail += site, _detail(op, refs)
    segment.settings, segment.pattern, segment.size = op.settings, op.pattern, 1
    segment.unfused, segment.captured_bytes = (call.primitive, op.params), op.nbytes


def _close(
    session: Session, segment: Segment, results: list[Value], taken: Sequence[Kept | int] | None
) -> tuple[list[Value], Wiring | None]:
    """The results of a user's jitted call stay real arrays, which its next call takes fastest."""
    with RUNTIME.lock:
        session.cut("another segment began")
        arrays = {slot: x for slot, x in enumerate(results) if isinstance(x, jax.Array)}
        RUNTIME.launched.extend(map(weakref.ref, arrays.values()))
        if results and getattr(results[0], "committed", False):
            segment.places[0] = tracing.devices_of(results[0].sharding)
        stay_real = segment.instructions[0].op.users_jit and not session.differentiating
        wiring = session.close_segment(segment, arrays, taken)
        for slot, x in arrays.items():
            if stay_real and wiring:
                x._made = segment.base + slot  # type: ignore[attr-defined]
            else:
                on_mesh = isinstance(segment.places.get(0), tuple)  # Then its type names the mesh.
                results[slot] = lazy_array(
                    jaxprs.typeof(x) if on_mesh else x.aval, segment, slot, x
                )
        return results, wiring


def _detail(op: Op, before: dict[int, Value]) -> object:
    """A graph must show the refs that a function captured as they were before the call."""
    if not before:
        return tracing.source.context

    def jaxpr() -> Jaxpr:
        params = {"jaxpr": op.jaxpr}
        return jaxprs.map_constants(lambda x: before.get(id(x), x), params, {})["jaxpr"]

    return Shown(tracing.source.context, jaxpr)


def before_delete(arrays: Sequence[Value], copy: bool = False) -> None:
    """Run the pending work that reads these arrays, and save those that history needs.

    With `copy`, the sessions that record a call for the debugger get copies of them all.
    """
    arrays = force_all([x for x in arrays if type(x) in ARRAY_CLASSES or isinstance(x, jax.Array)])
    with RUNTIME.lock:
        sessions = list(RUNTIME.sessions)
        for session in sessions:
            session.launch_readers_of(arrays)
        RUNTIME.log.rescue(arrays)
        if copy or any(session.differentiating for session in sessions):
            copies = copy_arrays(arrays)
            for session in sessions:
                session.keep_copies(arrays, copies)


def copy_arrays(arrays: Sequence[Value]) -> dict[int, Value]:
    """Copies in new memory, by the `id` of their originals. `whole` gives each as an array."""
    return copies_of(arrays, RUNTIME.totals)
