"""A cheap `jax.vmap`: each operation is batched once, where JAX would apply its rule each time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from ...._compat import Aval, Eqn, Jaxpr, Value, config, interpreters, jaxprs, tracing
from ...._compat.frames import RECOMPUTED_SCOPE
from ...._compat.interpreters import Dims
from ..._op import Op
from ..._segment import Shown
from .. import _interning
from ._extended import ExtendedTrace, as_bound


class BatchTracer(interpreters.BatchTracer):
    """JAX's, with a type that is given and not worked out, and with lazy mode's operators."""

    __slots__ = ("aval",)

    def __init__(self: Any, trace: Any, value: Value, dim: int, aval: Aval, source: object) -> None:
        self._trace = trace
        self.val = value
        self.batch_dim = dim
        self.aval = aval
        self.source_info = source


_MAPPED = {BatchTracer, interpreters.BatchTracer}


class BatchedOp(NamedTuple):
    op: Op
    dims: Dims  # Of its results.
    avals: tuple[Aval, ...]  # Their types without those dimensions.


class VmapTrace(ExtendedTrace, interpreters.BatchTrace):
    def record(
        self, op: Op, args: Sequence[Value], detail: object = None, traceback: object = None
    ) -> list[Value] | None:
        values, found, tag = [], [], self.tag
        for x in args:
            if (kind := type(x)) in _MAPPED and x._trace.tag is tag:
                values.append(x.val if kind is BatchTracer else as_bound(x.val))
                found.append(x.batch_dim)
            else:
                values.append(x)
                found.append(None)
        if found.count(None) == len(found):
            return self.parent_trace.record(op, values, detail, traceback)
        axis, dims = self.axis_data, tuple(found)
        batched: Any = op.derived.get(key := (BatchedOp, dims, axis.size))
        if batched is None:
            batched = op.derived[key] = _batch(op, axis, values, dims) or False
        if not batched:
            return None
        if type(detail) is Shown:
            shown = functools.partial(_batch_shown, detail.jaxpr, axis.size, dims, batched)
            detail = detail._replace(jaxpr=shown)
        traceback = traceback or tracing.traceback_here()
        if (results := self.parent_trace.record(batched.op, values, detail, traceback)) is None:
            return None
        source = interpreters.SourceInfo(traceback, tracing.source.context.name_stack)
        return [
            x if dim is None else BatchTracer(self, x, dim, aval, source)
            for x, dim, aval in zip(results, batched.dims, batched.avals)
        ]


def _batch(op: Op, axis: Any, values: Sequence[Value], dims: Dims) -> BatchedOp | None:
    """`op` for operands that have these batch dimensions, or None if only JAX can batch it."""
    if not op.on_tape or op.place:
        return None
    ins = [aval if d is None else jaxprs.typeof(x) for x, d, aval in zip(values, dims, op.ins)]
    recomputed = {id(eqn) for i, eqn in enumerate(op.jaxpr.eqns) if i in op.recomputed}
    found: list[Any] = []

    def equation(eqn: Eqn, operands: list[Value]) -> list[Value]:
        marked = id(eqn) in recomputed
        with jax.named_scope(RECOMPUTED_SCOPE) if marked else contextlib.nullcontext():
            return tracing.bind_equation(eqn, operands)

    def mapped(*operands: Value) -> list[Value]:
        seen, results, result_dims = interpreters.batch(
            lambda *xs: tracing.evaluate(op.jaxpr, xs, equation), axis, operands, dims
        )
        avals = (config.on_mesh(jaxprs.typeof(x), ins, op.settings) for x in seen)
        found.extend([result_dims, tuple(avals)])
        return results

    with config.configured(op.settings):
        traced = _interning.trace_function(mapped, ins)
    if traced is None:
        return None
    batched = Op(*traced, op.settings)
    batched.on_tape, batched.transforms = True, op.transforms
    scopes = (jaxprs.name_stack(eqn.source_info.name_stack)[0] for eqn in batched.jaxpr.eqns)
    batched.recomputed = {i for i, names in enumerate(scopes) if RECOMPUTED_SCOPE in names}
    return BatchedOp(batched, *found)


def _batch_shown(shown: Callable[[], Jaxpr], size: int, dims: Dims, batched: BatchedOp) -> Jaxpr:
    """What graphs show in an operation's place, batched just as that was."""
    jaxpr = shown()

    def call(*operands: Value) -> tuple[Value, ...]:
        return tuple(tracing.evaluate(jaxpr, operands, tracing.bind_equation))

    return tracing.to_jaxpr(jax.vmap(call, dims, batched.dims, axis_size=size), batched.op.ins)
