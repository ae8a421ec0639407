"""The traces and tracers of `vmap` and `jvp`, which lazy mode extends."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.interpreters import ad

from . import private, tracing
from .aliases import Function, Value

Dims = tuple[int | None, ...]  # The batch dimension of each value, or None if it has none.

BatchTrace: Any = private.BatchTrace
BatchTracer: Any = private.BatchTracer
JVPTrace: Any = private.JVPTrace
JVPTracer: Any = private.JVPTracer
Zero: Any = ad.Zero
SourceInfo: Any = source_info_util.SourceInfo


def register_tracer(cls: type) -> None:
    """Spare JAX a search of the class's bases for each operand."""
    private.pytype_aval_mappings[cls] = operator.attrgetter("aval")


def is_plain_axis(axis: Any) -> bool:
    """Whether a `vmap`'s axis has a known size, and lies on no mesh."""
    return type(axis.size) is int and axis.spmd_name is None and axis._ema is None


def batch(
    fn: Function, axis: Any, values: Sequence[Value], dims: Dims
) -> tuple[list[Value], list[Value], Dims]:
    """Map `fn` over a `vmap`'s axis, and leave that wherever the batching rules put it.

    It gives the results as `fn` sees them, then with their batch dimensions, and then those.
    """
    trace = BatchTrace(tracing.state.trace, private.TraceTag(), axis)
    tracers = [x if dim is None else BatchTracer(trace, x, dim) for x, dim in zip(values, dims)]
    with tracing.using_trace(trace):
        results = fn(*tracers)
    pairs = list(map(trace.to_batch_info, results))
    return results, [x for x, _ in pairs], tuple(dim for _, dim in pairs)


def without_jvp(context: Any) -> Any:
    """Source information, less the first "jvp" of its name stack."""
    parts = list(context.name_stack.stack)
    marks = (i for i, x in enumerate(parts) if x.name == "jvp" and type(x) is not private.Scope)
    if (mark := next(marks, None)) is None:
        return context
    del parts[mark]
    return SourceInfo(context.traceback, type(context.name_stack)(tuple(parts)))
