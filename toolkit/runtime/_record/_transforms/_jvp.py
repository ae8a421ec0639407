"""A cheap `jax.jvp`: each operation is followed by one that was remembered for its tangents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...._compat import Aval, Value, interpreters, jaxprs, tracing
from ..._op import Op
from ..._segment import Derivative, Shown
from . import _op_derivatives
from ._extended import ExtendedTrace, as_bound, derivative_of


class JVPTracer(interpreters.JVPTracer):
    """JAX's, with a type that is given and not worked out, and with lazy mode's operators."""

    __slots__ = ("aval",)

    def __init__(self: Any, trace: Any, primal: Value, tangent: Value, aval: Aval) -> None:
        self._trace = trace
        self.primal = primal
        self.tangent = tangent
        self.aval = aval


_DUAL = {JVPTracer, interpreters.JVPTracer}


class JvpTrace(ExtendedTrace, interpreters.JVPTrace):
    _contexts: tuple[Any, Any] = None, None  # The latest one, with its "jvp" and without.

    def record(
        self, op: Op, args: Sequence[Value], detail: object = None, traceback: object = None
    ) -> list[Value] | None:
        primals, tangents, active, parent = [], [], [], self.parent_trace
        for x, aval in zip(args, op.ins):
            dual = type(x) in _DUAL and x._trace.tag is self.tag
            primals.append(as_bound(x.primal) if dual else x)
            active.append(dual and type(x.tangent) is not interpreters.Zero)
            if active[-1]:
                if jaxprs.typeof(x.tangent) != aval:
                    return None  # If only one is weakly typed, JAX's rules differ on the result.
                tangents.append(as_bound(x.tangent))
        if not tangents:
            return parent.record(op, primals, self._as_primal(detail), traceback)
        if (jvp := _op_derivatives.jvp_of(op, tuple(active))) is None:
            return None
        # Each gets a traceback of its own, since a site that follows itself means a loop.
        results = parent.record(op, primals, self._as_primal(detail))
        if results is not None and jvp.reached:
            operands = [*primals, *results, *tangents]
            found = parent.apply(jvp.op, operands, derivative_of(results[0]))
            for i, tangent in zip(jvp.reached, found):
                results[i] = JVPTracer(self, results[i], tangent, op.outs[i])
        return results

    def _as_primal(self, detail: Any) -> object:
        """A graph searches what has "jvp" in its name stack for tangents, and this has none."""
        if type(detail) is Derivative:
            return detail
        if type(detail) is Shown:
            return detail._replace(context=self._as_primal(detail.context))
        if (context := detail or tracing.source.context) is not self._contexts[0]:
            self._contexts = context, interpreters.without_jvp(context)
        return self._contexts[1]
