"""Operations, each interned once for its primitive, parameters, input types and settings."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Sequence

from ..._compat import Aval, Function, Jaxpr, Params, Primitive, Value, jaxprs, tracing
from .._contexts import Context
from .._op import Op
from .._state import RUNTIME
from .._structure import Contents, contents, equation_key, is_jax_own, is_users, with_snapshots

LIGHT_JIT = 40  # Equations. A user's `jit` call with more is dispatched as it is.

context = RUNTIME.contexts.current


def for_primitive(
    primitive: Primitive, args: Sequence[Value], params: Params, outs: Sequence[Aval] = ()
) -> Op | None:
    """The operation that applies `primitive`, or None when it cannot be recorded.

    `outs` gives the types of its results, for a primitive that has no rule for them.
    """
    jit = primitive.name == "jit"
    if (now := context()) is None or (jit and _is_heavy(params["jaxpr"])):
        return None
    avals = tuple(map(jaxprs.typeof, args))
    plain: Hashable = primitive, avals, *params.items()
    try:
        if (op := now.table.get(plain)) is not None:
            return op
    except TypeError:
        plain = None
    if jit and not can_inline(params):
        return None
    found = Contents()
    key = equation_key(primitive, params, found), avals
    if not found.fusable:
        return None
    if (op := now.table.get(key)) is None:
        outs, effects = (outs, ()) if outs else result_types(primitive, params, avals)
        if (
            effects
            or not tracing.can_lower(primitive)
            or not all(map(tracing.is_array_type, (*avals, *outs)))
        ):
            return None
        jaxpr = tracing.one_equation(primitive, with_snapshots(params), avals, outs)
        op = Op(jaxpr, found, now.settings)
        op.users_jit = jit and is_users(params)
        op.note_compile = RUNTIME.recompiles.payer(params["jaxpr"]) if op.users_jit else None
        now.table.put(key, op)
    # A jaxpr in the key may be a new object on each call, until the same one has come twice.
    latest = weakref.ref(params["jaxpr"]) if jit and not found.users_code else None
    if plain and (found.equations == 1 or (latest and op.derived.get("jaxpr") == latest)):
        now.table.put(plain, op)
    op.derived["jaxpr"] = latest
    return op


def _is_heavy(jaxpr: Jaxpr) -> bool:
    return len(jaxpr.eqns) > LIGHT_JIT and not is_jax_own(jaxpr)


def can_inline(params: Params) -> bool:
    if _is_heavy(jaxpr := params["jaxpr"]) or jaxprs.is_placed(params):
        return False
    found = contents(jaxpr)
    return is_jax_own(jaxpr) or (found.equations <= LIGHT_JIT and not found.control_flow)


def result_types(
    primitive: Primitive, params: Params, avals: Sequence[Aval]
) -> tuple[Sequence[Aval], Collection[object]]:
    """The types of a primitive's results, and its effects."""
    try:
        with jaxprs.eagerly():
            outs, effects = primitive.abstract_eval(*avals, **params)
    except Exception:  # It has no rule, or JAX's own path raises the error that users know.
        return (), {"unknown"}
    return outs if primitive.multiple_results else [outs], effects


def trace_function(fn: Function, avals: Sequence[Aval]) -> tuple[Jaxpr, Contents] | None:
    """What `fn`, which runs no code of the user's, does to these types, if that can be fused."""
    try:
        jaxpr = tracing.to_jaxpr(fn, avals)
    except Exception:  # JAX's own path raises the error that users know.
        return None
    found = contents(jaxpr, anonymous=True)
    on_arrays = all(map(tracing.is_array_type, (*jaxpr.in_avals, *jaxpr.out_avals)))
    # Its effect may be that of reading the axis of a `vmap`, which only JAX can batch.
    return (jaxpr, found) if found.fusable and on_arrays and not jaxpr.effects else None


def for_function(fn: Function, avals: Sequence[Aval], now: Context) -> Op | None:
    """The operation that `trace_function` finds."""
    if (traced := trace_function(fn, avals)) is None:
        return None
    jaxpr, found = traced
    # `a - b` comes by one way for a real array and by another for a lazy one, and is one operation.
    op = now.table.get(found) or now.table.put(found, Op(jaxpr, found, now.settings))
    op.on_tape = not found.control_flow  # Whatever rules it has are JAX's own.
    return op


def memoized(key: Hashable, fn: Function, args: Sequence[Value]) -> Op | None:
    """`for_function`, traced once for each `key` and the types of `args`."""
    if (now := context()) is None:
        return None
    avals = tuple(map(jaxprs.typeof, args))
    return now.table.get((key, avals)) or now.table.put((key, avals), for_function(fn, avals, now))
