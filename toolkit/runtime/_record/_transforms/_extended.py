"""What lazy mode's extensions of JAX's traces share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.linear_util import WrappedFun

from ...._compat import Params, Primitive, PyTree, Value, interpreters, tracing
from ..._array import LazyArray, address
from ..._segment import Derivative
from .. import _changing_statics, _interning
from .._lazy_trace import RecordingTrace


class ExtendedTrace(RecordingTrace):
    """A trace of JAX's over one that records. What it cannot `record` takes JAX's own path."""

    __slots__ = ()
    parent_trace: RecordingTrace
    tag: object  # JAX's tracers belong to every trace that has their trace's tag.

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Value], params: Params
    ) -> PyTree:
        results = None
        if any(isinstance(x, tracing.Tracer) for x in args):  # Or NumPy data may have to move.
            if primitive.name in _changing_statics.PRIMITIVES:
                general = _changing_statics.generalize(self.session, primitive, args, params)
                results = self.record_general(general)
            if results is None:
                op = _interning.for_primitive(primitive, args, params)
                results = self.record(op, args) if op and op.on_tape else None
        if results is None:
            return super().process_primitive(primitive, args, params)  # type: ignore[misc]
        return results if primitive.multiple_results else results[0]

    def custom_call(
        self,
        primitive: Primitive,
        functions: Sequence[WrappedFun],
        args: Sequence[Value],
        params: Params,
    ) -> PyTree:
        return tracing.call_custom(self, primitive, functions, args, **params)


def as_bound(x: Value) -> Value:
    """What `bind` would make of a value that JAX wrapped as it came, such as NumPy's."""
    return x if type(x) is LazyArray or isinstance(x, tracing.Tracer) else tracing.canonical(x)


def beneath(x: Value) -> tuple[Value, tuple[Any, ...]]:
    """The array under all of a value's tracers, and each `vmap` on the way with its dimension."""
    axes: tuple[Any, ...] = ()
    while type(x) is not LazyArray and isinstance(x, tracing.Tracer):
        if not isinstance(x, interpreters.BatchTracer):
            if (primal := getattr(x, "primal", None)) is None:
                break  # It has escaped from its transformation, which recording will report.
            x = primal
        else:
            axes += () if x.batch_dim is None else (x._trace.tag, x.batch_dim)
            x = x.val
    return x, axes


def derivative_of(result: Value) -> Derivative | None:
    """The detail of the instructions that differentiate the one which gave `result`."""
    array = result if type(result) is LazyArray else beneath(result)[0]
    return Derivative(address(array)) if type(array) is LazyArray else None
