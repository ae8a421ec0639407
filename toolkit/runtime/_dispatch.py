"""Calls that run as they are, such as users' jitted steps, callbacks and writes to refs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs, tracing
from . import _inputs, _ops, _sites
from ._array import LazyArray, force, new_array
from ._history import HISTORY
from ._metrics import TOTALS
from ._pattern import Pattern
from ._program import copy_arrays
from ._segment import LOCK
from ._session import SESSIONS, Session


def dispatch(session: Session, primitive: Any, args: Sequence[Any], params: Any) -> list[Any]:
    """Run a primitive at once, as eager JAX would, and remember the call."""
    site = _sites.here()
    if not session.differentiating:
        session.visit(site)
        if primitive.name == "jit" and _ops.is_users(params):
            session.steps.heavy_work()
    session.cut(f"`{params.get('name') or primitive.name}` runs as it is", site)
    values = list(map(force, args))
    avals = tuple(map(jaxprs.typeof, values))
    donated = [x for x, gone in zip(values, _ops.donated(primitive, params)) if gone]
    copies = before_delete(donated, copy=session.remembers) if donated else {}
    inputs = [copies.get(id(x), x) for x in values]
    if session.remembers:
        inputs = list(map(_snapshot, inputs, avals))
    try:
        results = tracing.run_now(primitive, values, params)
    except Exception:
        if session.private:  # The debugger opens the call that failed.
            _remember(
                session, _ops.dispatched(primitive, params, avals, ()), args, inputs, (), site
            )
        raise
    TOTALS.executions += 1
    op = _ops.dispatched(primitive, params, avals, results)
    return _remember(session, op, args, inputs, results, site)


def _snapshot(x: Any, aval: Any) -> Any:
    """What history keeps of an argument that the call, or later code, may change."""
    if type(x) is tracing.RealArray or isinstance(x, int | float | complex):
        return x
    if tracing.is_ref(x):
        with jaxprs.eagerly():
            return jax.new_ref(x[...])
    return (
        x
        if isinstance(x, jax.Array) or not tracing.is_array_type(aval)
        else np.array(x, aval.dtype)
    )


def _remember(
    session: Session, op: _ops.Op, args: Sequence[Any], inputs: Any, results: Any, site: _sites.Site
) -> list[Any]:
    with LOCK:
        segment = session.open_segment(op.settings)
        operands = [
            _inputs.add_scalar(segment, value)
            if isinstance(x, int | float | complex)
            else _inputs.add_input(
                segment, x, value, (x._segment, x._slot) if type(x) is LazyArray else None, site
            )
            for x, value in zip(args, inputs)
        ]
        for captured in getattr(
            jaxprs.call_body(op.jaxpr.eqns[0].primitive.name, op.jaxpr.eqns[0].params), "consts", ()
        ):
            if isinstance(captured, jax.Array):  # History holds it too, so it must count.
                _inputs.add_input(segment, captured, force(captured), None, site)
        if op.pattern is None or op.pattern.instructions[0].operands != operands:
            op.pattern = Pattern([op, 0, *operands])
        segment.trail += site, tracing.source.context
        segment.pattern, segment.size = op.pattern, 1
        if results and op.contents.effectful and not any(map(tracing.is_ref, results)):
            segment.stored = results
        wrapped = [
            new_array(x.aval, segment, slot, x) if isinstance(x, jax.Array) else x
            for slot, x in enumerate(map(force, results))
        ]
        if results and getattr(results[0], "committed", False):
            segment.places[0] = _inputs.place_of(results[0].sharding)
        session.close_segment([x for x in wrapped if type(x) is LazyArray])
        return wrapped


def before_delete(arrays: Sequence[Any], copy: bool = False) -> dict[int, Any]:
    """Run the pending work that reads these arrays. With `copy`, give history copies, by `id`."""
    arrays = [force(x) for x in arrays if isinstance(x, jax.Array)]
    with LOCK:
        for session in list(SESSIONS):
            if session.segment and any(id(x) in session.segment.operands for x in arrays):
                session.cut("an input was deleted or donated")
        copies = dict(zip(map(id, arrays), copy_arrays(arrays))) if copy else {}
        for history in {HISTORY, *(session.history for session in SESSIONS)}:
            history.replace(copies)
        return copies
