"""The derivative of one operation, worked out by JAX once and then remembered."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax

from ...._compat import Eqn, Function, PyTree, Value, config, jaxprs, tracing
from ...._values import is_inexact
from ..._op import Op

T = TypeVar("T")


class OpVjp(NamedTuple):
    """From an operation's operands, its results and the cotangents in use, to its operands'."""

    op: Op
    reached: tuple[int, ...]  # The operands that get a cotangent. The rest get a symbolic zero.


def pick(items: Sequence[T], mask: Sequence[bool]) -> list[T]:
    return [item for item, on in zip(items, mask) if on]


def restrict(fn: Function, primals: Sequence[Value], active: Sequence[bool]) -> Function:
    """`fn` as a function of its active operands alone."""

    def restricted(*values: Value) -> PyTree:
        given = iter(values)
        return fn([next(given) if on else x for x, on in zip(primals, active)])

    return restricted


def varies(result: Value) -> bool:
    """Whether a result depends on what the current `jax.vjp` differentiates."""
    return tracing.belongs_to(result, tracing.state.trace) and is_inexact(result.dtype)


def _opened(eqn: Eqn, operands: list[Value]) -> list[Value]:
    if eqn.primitive.name == "jit":
        return tracing.evaluate(eqn.params["jaxpr"], operands, _opened)
    return tracing.bind_equation(eqn, operands)


def varying_results(op: Op, active: tuple[bool, ...]) -> tuple[bool, ...] | None:
    """Which results depend on the active operands. None if only JAX can differentiate it."""
    if active not in op.derived:
        op.derived[active] = None
        if op.on_tape:
            with contextlib.suppress(Exception):  # JAX's own path raises the error that users know.
                op.derived[active] = _derive(op, active, None)[0]
    return op.derived[active]


def vjp_of(op: Op, active: tuple[bool, ...], used: tuple[bool, ...]) -> OpVjp:
    if (active, used) not in op.derived:
        _derive(op, active, used)
    return op.derived[active, used]


def _derive(
    op: Op, active: tuple[bool, ...], used: tuple[bool, ...] | None
) -> tuple[tuple[bool, ...], OpVjp]:
    """Differentiate for the cotangents in `used`, or else for those of all varying results."""
    count, chosen = len(op.ins), list[bool]()

    def forward(values: list[Value]) -> PyTree:
        results = tracing.evaluate(op.jaxpr, values, _opened)
        chosen.extend(used or map(varies, results))
        return pick(results, chosen), results

    def both(*values: Value) -> list[Value]:
        primals, cotangents = values[:count], values[count:]
        _, back, results = jax.vjp(
            restrict(forward, primals, active), *pick(primals, active), has_aux=True
        )
        return [*results, *back(pick(cotangents, chosen))]

    with config.configured(op.settings):
        types = [aval.to_tangent_aval() if is_inexact(aval.dtype) else aval for aval in op.outs]
        closed = tracing.to_jaxpr(both, (*op.ins, *types))
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    results, parts = jaxpr.outvars[: len(op.outs)], jaxpr.outvars[len(op.outs) :]
    operands, cotangents = jaxpr.invars[:count], pick(jaxpr.invars[count:], chosen)
    flows = set(map(id, cotangents))
    for eqn in jaxpr.eqns:  # A dense zero would turn into NaN where it met an infinite slope.
        if not flows.isdisjoint(map(id, eqn.invars)):
            flows.update(map(id, eqn.outvars))
    reached = [id(part) in flows for part in parts]
    # The results are given, so the equations that only made them can go.
    made = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    given = [
        var
        if id(var) in made and len(made[id(var)].outvars) == 1 and var not in results[:i]
        else tracing.Var(aval)
        for i, (var, aval) in enumerate(zip(results, op.outs))
    ]
    eqns = _behind(jaxpr.eqns, pick(parts, reached), given)
    forward_eqns = set(map(id, _behind(jaxpr.eqns, results, ())))
    invars = *operands, *given, *cotangents
    derived = tracing.closed(jaxpr.constvars, invars, pick(parts, reached), eqns, consts)
    backward = Op(derived, op.contents, op.settings)
    backward.recomputed = {i for i, eqn in enumerate(eqns) if id(eqn) in forward_eqns}
    positions = [i for i, on in enumerate(active) if on]
    found = op.derived[active, tuple(chosen)] = OpVjp(backward, tuple(pick(positions, reached)))
    return tuple(chosen), found


def _behind(eqns: Sequence[Eqn], roots: Sequence[object], known: Sequence[object]) -> list[Eqn]:
    stops, found = set(map(id, known)), []
    wanted = set(map(id, roots)) - stops
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted |= set(map(id, eqn.invars)) - stops
            found.append(eqn)
    return found[::-1]
