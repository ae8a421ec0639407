"""The derivatives of one operation, worked out by JAX once and then remembered."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax

from ...._compat import Eqn, Function, Jaxpr, PyTree, Value, config, jaxprs, tracing
from ...._values import is_inexact
from ..._op import JVP, VJP, Op

T = TypeVar("T")


class OpDerivative(NamedTuple):
    """A function of an operation's operands and results, and of the (co)tangents in use.

    A VJP gives cotangents for the operands, and a JVP gives tangents for the results.
    """

    op: Op
    reached: tuple[int, ...]  # The positions that get one. The rest get a symbolic zero.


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


def vjp_of(op: Op, active: tuple[bool, ...], used: tuple[bool, ...]) -> OpDerivative:
    if (active, used) not in op.derived:
        _derive(op, active, used)
    return op.derived[active, used]


def _derive(
    op: Op, active: tuple[bool, ...], used: tuple[bool, ...] | None
) -> tuple[tuple[bool, ...], OpDerivative]:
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
    positions = [i for i, on in enumerate(active) if on]
    found = op.derived[active, tuple(chosen)] = _linear_part(op, closed, chosen, positions, VJP)
    return tuple(chosen), found


def jvp_of(op: Op, active: tuple[bool, ...]) -> OpDerivative | None:
    """For tangents of the active operands' own types. None if only JAX can differentiate it."""
    if (key := (JVP, active)) not in op.derived:
        op.derived[key] = None
        if op.on_tape:
            with contextlib.suppress(Exception):  # JAX's own path raises the error that users know.
                op.derived[key] = _derive_jvp(op, active)
    return op.derived[key]


def _derive_jvp(op: Op, active: tuple[bool, ...]) -> OpDerivative:
    count = len(op.ins)
    positions = [i for i, aval in enumerate(op.outs) if is_inexact(aval.dtype)]

    def both(*values: Value) -> list[Value]:
        primals = values[:count]
        call = restrict(lambda xs: tracing.evaluate(op.jaxpr, xs, _opened), primals, active)
        results, tangents = jax.jvp(call, tuple(pick(primals, active)), values[count:])
        return [*results, *(tangents[i] for i in positions)]

    with config.configured(op.settings):
        closed = tracing.to_jaxpr(both, (*op.ins, *pick(op.ins, active)))
    return _linear_part(op, closed, [True] * sum(active), positions, JVP)


def _linear_part(
    op: Op, closed: Jaxpr, used: Sequence[bool], positions: Sequence[int], kind: tuple[str, ...]
) -> OpDerivative:
    """Take the derivative out of a jaxpr that gives `op`'s results and then its derivatives.

    Its inputs are the operands and then (co)tangents, of which only the `used` ones are read.
    """
    count, (jaxpr, consts) = len(op.ins), jaxprs.open_jaxpr(closed)
    results, parts = jaxpr.outvars[: len(op.outs)], jaxpr.outvars[len(op.outs) :]
    operands, linear = jaxpr.invars[:count], pick(jaxpr.invars[count:], used)
    flows = set(map(id, linear))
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
    forward_eqns = () if op.transforms else set(map(id, _behind(jaxpr.eqns, results, ())))
    invars = *operands, *given, *linear
    derived = tracing.closed(jaxpr.constvars, invars, pick(parts, reached), eqns, consts)
    derivative = Op(derived, op.contents, op.settings)
    derivative.recomputed = {i for i, eqn in enumerate(eqns) if id(eqn) in forward_eqns}
    derivative.on_tape, derivative.transforms = True, kind
    return OpDerivative(derivative, tuple(pick(positions, reached)))


def _behind(eqns: Sequence[Eqn], roots: Sequence[object], known: Sequence[object]) -> list[Eqn]:
    stops, found = set(map(id, known)), []
    wanted = set(map(id, roots)) - stops
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted |= set(map(id, eqn.invars)) - stops
            found.append(eqn)
    return found[::-1]
