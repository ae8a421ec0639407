"""The JAX `Trace` that stands where the evaluating one does, and so sees every primitive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.linear_util import WrappedFun

from ..._compat import (
    Aval,
    Eqn,
    Jaxpr,
    Params,
    Primitive,
    PyTree,
    Value,
    config,
    jaxprs,
    patches,
    tracing,
)
from ..._values import is_inexact, snapshot
from ...graph import Trait, ops_with
from .._array import LazyArray, force, has_history, materialize
from .._log import birth_of
from .._op import Op
from .._segment import Shown
from .._state import RUNTIME
from .._structure import with_snapshots
from . import _changing_statics, _interning
from ._session import Session
from ._unfused import dispatch

Special = Callable[..., Sequence[Value] | None]  # Handles one primitive, or returns None.


class RecordingTrace:
    """Lazy mode's trace, or that of a transformation whose operations end up there."""

    __slots__ = ()
    session: Session
    # Given an `Op`, its operands, and perhaps a detail and a traceback: its results. If it gives
    # None then nothing was recorded, and the operation must take JAX's own path.
    record: Callable[..., list[Value] | None]
    custom_call: Callable[..., PyTree]

    def apply(self, op: Op, args: Sequence[Value], detail: object = None) -> list[Value]:
        """Record an operation or, failing that, run its equations one by one."""
        if (results := self.record(op, args, detail)) is not None:
            return results
        return tracing.evaluate(op.jaxpr, args, self._run_equation)

    def record_general(self, general: _changing_statics.General | None) -> list[Value] | None:
        if general is None:
            return None
        return self.record(
            general.op, general.operands, Shown(tracing.source.context, general.shown, True)
        )

    def _run_equation(self, eqn: Eqn, args: list[Value]) -> list[Value]:
        if type(self) is LazyTrace:  # Its placement calls for that.
            return dispatch(self.session, eqn.primitive, args, eqn.params)
        with tracing.using_trace(self):
            return tracing.bind_equation(eqn, args)


class LazyTrace(RecordingTrace, tracing.Trace):
    def __init__(self, session: Session) -> None:
        super().__init__()
        tracing.share_cache_key(self)
        self.session = session
        self.record = session.record

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Value], params: Params
    ) -> PyTree:
        results = None
        if primitive.name in _SPECIAL:
            results = _SPECIAL[primitive.name](self, primitive, args, params)
        if (
            results is None
            and (op := _interning.for_primitive(primitive, args, params)) is not None
        ):
            results = self._fuse(op, primitive, args, params)
        if results is None:
            results = self.run_as_it_is(primitive, args, params)
        return results if primitive.multiple_results else results[0]

    def _fuse(self, op: Op, primitive: Primitive, args: Sequence[Value], params: Params) -> PyTree:
        if op.users_jit and self.session.pending is None:
            return None  # With nothing to fuse it with, JAX's own program for it is the best.
        results = self.record(op, args, _as_called(op, primitive, params))
        if op.users_jit and not self.session.differentiating:
            self.session.cuts.heavy_work()
        return results

    def run_as_it_is(
        self, primitive: Primitive, args: Sequence[Value], params: Params
    ) -> list[Value]:
        return dispatch(self.session, primitive, args, params)

    def stage_value(self, x: Value) -> PyTree:
        if isinstance(x, jax.Array):
            return x
        if (shadow := self.session.shadow_of(x)) is not None:
            return shadow
        if np.ndim(x):
            return self.from_host([x], lambda copy: [tracing.to_device(copy)])[0]
        return self.process_primitive(jax.lax.copy_p, [x], {})

    def from_host(
        self, values: Sequence[Value], transfer: Callable[..., list[Value]]
    ) -> list[Value]:
        """Move NumPy data to a device. The results are ordinary arrays: inputs of the segment."""
        patches.adapt_libraries()
        with jaxprs.eagerly():  # On a CPU an array may share the memory that it is given.
            arrays = transfer(*map(snapshot, values))
        for x, array in zip(values, arrays):
            if not isinstance(x, jax.Array):
                self.session.note_upload(array)
            elif self.session.is_independent(x):
                self.session.independent[id(array)] = weakref.ref(array)
            elif array is not x and has_history(x):
                self.session.note_unrecorded_call([x], [array])
            elif array is not x and type(array) is tracing.RealArray:
                array._birth = birth_of(x)
            if not isinstance(x, jax.Array) and np.ndim(x):
                self.session.names.note_conversion(x, array, RUNTIME.sites.here())
        return arrays

    def process_call(
        self, primitive: Primitive, fun: WrappedFun, args: Sequence[Value], params: Params
    ) -> PyTree:
        with tracing.using_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_jvp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        jvp: WrappedFun,
        args: Sequence[Value],
        **params: Any,
    ) -> PyTree:
        return self.custom_call(primitive, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        fwd: WrappedFun,
        bwd: WrappedFun,
        args: Sequence[Value],
        **params: Any,
    ) -> PyTree:
        return self.custom_call(primitive, (fun, fwd, bwd), args, params)

    def process_custom_transpose(
        self, primitive: Primitive, call: WrappedFun, args: Sequence[Value], **_: object
    ) -> PyTree:
        return self.process_call(primitive, call, args, {})

    def custom_call(
        self,
        primitive: Primitive,
        functions: Sequence[WrappedFun],
        args: Sequence[Value],
        params: Params,
    ) -> PyTree:
        """Run the function as eager JAX does, and keep its derivative rule for the graph."""
        results = self.process_call(primitive, functions[0], args, {})
        # A float that is handed back must not pass for the operand, whose derivative is another.
        results = [x * 1.0 if type(x) is float else x for x in results]
        values, count = [*args, *results], len(args)
        inexact = (is_inexact(getattr(x, "dtype", None)) for x in results)
        if not any(inexact) or any(map(tracing.is_ref, values)):
            return results
        if (op := _interning.memoized(("custom", count), lambda *xs: xs[count:], values)) is None:
            return results
        with_rule = functools.partial(_with_rule, primitive, functions, params, op.ins, count)
        recorded = self.record(op, values, Shown(tracing.source.context, with_rule)) or results
        return [new if isinstance(x, jax.Array) else x for x, new in zip(results, recorded)]

    def process_shard_map(
        self, primitive: Primitive, fun: WrappedFun, args: Sequence[Value], **params: Any
    ) -> PyTree:
        packed = []

        def call(trace: Any, values: Sequence[Value]) -> list[Value]:
            packed.append(trace.process_shard_map(primitive, fun, list(values), **params))
            return list(packed[-1])

        def staged() -> list[Value]:
            trace = tracing.state.trace
            with jaxprs.eagerly():
                return call(trace, args)

        try:
            jaxpr = tracing.to_jaxpr(staged, ()) if _interning.context() else None
        except jax.errors.JAXTypeError:  # Its body reads values, which only eager JAX allows.
            jaxpr = None
        if jaxpr is None:
            with jaxprs.eagerly():
                results = call(tracing.eval_trace, list(map(force, args)))
        else:
            results = tracing.evaluate(jaxpr, (), self._staged_equation)
        return tracing.repacked(packed[-1], results)

    def _staged_equation(self, eqn: Eqn, args: list[Value]) -> list[Value]:
        if eqn.primitive.name != "shard_map":
            with tracing.using_trace(self):
                return tracing.bind_equation(eqn, args)
        op = _interning.for_primitive(
            eqn.primitive, args, eqn.params, [var.aval for var in eqn.outvars]
        )
        results = op and self.record(op, args, _as_called(op, eqn.primitive, eqn.params))
        return results or self.run_as_it_is(eqn.primitive, args, eqn.params)

    def process_map(
        self, primitive: Primitive, fun: WrappedFun, args: Sequence[Value], params: Params
    ) -> PyTree:
        self.session.cut("`pmap` runs as it is")  # Since jax 0.8, `pmap` is a `shard_map`.
        results = tracing.eval_trace.process_map(primitive, fun, materialize([*args]), params)
        self.session.note_unrecorded_call(args, results)
        return results


def _as_called(op: Op, primitive: Primitive, params: Params) -> Shown | None:
    """Calls that differ only in their derivative rules share an `Op`. A graph needs this call's."""
    if not op.contents.users_code:
        return None
    jaxpr = functools.partial(
        tracing.one_equation, primitive, with_snapshots(params), op.ins, op.outs
    )
    return Shown(tracing.source.context, jaxpr)


def _with_rule(
    primitive: Primitive,
    functions: Sequence[WrappedFun],
    params: Params,
    avals: Sequence[Aval],
    count: int,
) -> Jaxpr:
    """A jaxpr from the arguments and the results to the results, with the custom derivative."""

    def call(*values: Value) -> list[Value]:
        results = list(map(jax.lax.stop_gradient, values[count:]))
        primal = tracing.with_primal(functions[0], lambda *_: results)
        rules = primal, *functions[1:]
        return tracing.call_custom(tracing.state.trace, primitive, rules, values[:count], **params)

    return tracing.to_jaxpr(call, avals)


def _open(trace: LazyTrace, primitive: Primitive, args: Sequence[Value], params: Params) -> PyTree:
    """Eager JAX runs these calls one operation at a time."""
    if type(trace) is not LazyTrace:
        return None
    with tracing.using_trace(trace):
        return primitive.impl(*args, **params)


def _device_put(
    trace: LazyTrace, primitive: Primitive, args: Sequence[Value], params: Params
) -> PyTree:
    if any(jaxprs.donated(primitive, params)) or any(isinstance(x, tracing.Tracer) for x in args):
        return None
    shadows = list(map(trace.session.shadow_of, args))
    if not any(params["devices"]) and all(x is not None for x in shadows):
        return shadows
    recordable = (x._real is None if type(x) is LazyArray else _is_number(x) for x in args)
    if not any(params["devices"]) and all(recordable) and _interning.context():
        return [trace.process_primitive(jax.lax.copy_p, [x], {}) for x in args]
    is_on_host = not any(isinstance(x, jax.Array) for x in args)
    if is_on_host and not (any(params["devices"]) or config.mesh_devices(config.settings())):
        return trace.from_host(args, lambda *copies: list(map(tracing.to_device, copies)))
    if any(type(x) is LazyArray for x in args):  # An array that need not move is handed back.
        moved = trace.run_as_it_is(primitive, args, params)
        return [x if force(x) is force(y) else y for x, y in zip(args, moved)]
    return trace.from_host(args, lambda *copies: tracing.run_now(primitive, [*copies], params))


def _is_number(x: Value) -> bool:
    return not (isinstance(x, jax.Array) or np.ndim(x))


def _convert(
    trace: LazyTrace, primitive: Primitive, args: Sequence[Value], params: Params
) -> PyTree:
    """This is how JAX moves NumPy data, and under `grad` it converts values to their own type."""
    (x,) = args
    if not (isinstance(x, tracing.Tracer) or (not isinstance(x, jax.Array) and np.ndim(x))):
        return None
    aval, wanted = jaxprs.typeof(x), (params["new_dtype"], params["weak_type"], params["sharding"])
    unchanged = (aval.dtype, aval.weak_type, None) == wanted
    if isinstance(x, tracing.Tracer):
        return args if unchanged and tracing.belongs_to(x, trace) else None
    if unchanged and not config.mesh_devices(config.settings()):
        return [trace.stage_value(x)]
    return trace.from_host(args, lambda copy: tracing.run_now(primitive, [copy], params))


def _generalize(
    trace: LazyTrace, primitive: Primitive, args: Sequence[Value], params: Params
) -> PyTree:
    return trace.record_general(
        _changing_statics.generalize(trace.session, primitive, args, params)
    )


_SPECIAL: dict[str, Special] = {
    **dict.fromkeys(ops_with(Trait.INLINED), _open),
    "device_put": _device_put,
    "stage": lambda trace, _, args, __: [trace.stage_value(args[0])],
    "convert_element_type": _convert,
    "platform_index": lambda _, *call: tracing.run_now(*call),  # It may have no branch to pick.
    **dict.fromkeys(_changing_statics.PRIMITIVES, _generalize),
}
