"""A cheap `jax.grad`: a tape of remembered VJPs, where JAX would linearize each operation."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.extend.linear_util import WrappedFun

from ...._compat import Aval, Function, Params, Primitive, PyTree, Value, jaxprs, tracing
from ...._values import snapshot
from ..._array import LazyArray, address, lazy_array
from ..._copies import whole
from ..._op import Op
from ..._segment import Address, Links, Root
from ..._state import RUNTIME
from .. import _interning
from .._lazy_trace import LazyTrace, RecordingTrace
from . import _op_derivatives
from ._extended import beneath, derivative_of
from ._jax_vjp import Call, JaxVjp

# What differentiates one call: JAX, or an operation with its active operands and their values.
_How = JaxVjp | tuple[Op, tuple[bool, ...], list[Value]]
# That, the places on the tape of its operands and results, and those results.
_Entry = tuple[_How, list[int], list[int], list[Value]]


class Taped(tracing.Tracer):
    """A value that depends on what is being differentiated."""

    __slots__ = ("aval", "index", "primal")

    def __init__(self, tape: Tape, primal: Value) -> None:
        self._trace = tape  # type: ignore[misc]
        self.primal, self.aval = primal, jaxprs.typeof(primal)
        self.index = tape.size = tape.size + 1

    def to_concrete_value(self) -> PyTree:
        return tracing.concrete_value(self.primal)

    def _short_repr(self) -> str:
        return f"GradTracer(primal={self.primal}, typeof(tangent)={self.aval.str_short(True)})"

    __repr__ = __str__ = _short_repr


class Tape(LazyTrace):
    """Records each operation lazily, and notes how to pull a cotangent back through it."""

    def __init__(self, parent: RecordingTrace) -> None:
        super().__init__(parent.session)
        self.parent, self.size = parent, 0
        self.record = self._record
        self.requires_low = False  # Lowering a high-level primitive would lose its rule.
        self.unread: tuple[Aval, ...] = ()  # The types of the arguments, until one is read.
        self._entries: list[_Entry] = []
        self._refs: dict[
            int, tuple[jax.Ref, Value]
        ] = {}  # By `id`: each ref made here, and its value.

    def split(self, args: Sequence[Value]) -> tuple[list[Value], list[int]]:
        """The primal values, and their places on the tape or 0."""
        primals, indices = [], []
        for x in args:
            taped = type(x) is Taped and x._trace is self
            primals.append(x.primal if taped else x)
            indices.append(x.index if taped else 0)
        return primals, indices

    def _record(
        self, op: Op, args: Sequence[Value], detail: object = None, traceback: object = None
    ) -> list[Value] | None:
        primals, indices = self.split(args)
        if not any(indices):
            return self.parent.record(op, primals, detail, traceback)
        active = tuple(map(bool, indices))
        varying = op.derived.get(active) or _op_derivatives.varying_results(op, active)
        if (
            varying is None
            or (results := self.parent.record(op, primals, detail, traceback)) is None
        ):
            return None
        if self.unread:
            self._mark_root(indices)
        if True not in varying:
            return results
        primals = [x if isinstance(x, _IMMUTABLE) else snapshot(x) for x in primals]
        return self._note((op, active, primals), indices, results, varying)

    def _mark_root(self, indices: Sequence[int]) -> None:
        """If the latest operation read an argument, note that, for finding the steps."""
        operands = (i for i, index in enumerate(indices) if 0 < index <= len(self.unread))
        if (operand := next(operands, None)) is not None and self.session.pending:
            segment = self.session.pending.segment
            segment.roots[segment.size - 1], self.unread = Root(operand, self.unread), ()

    def _note(
        self, how: _How, indices: list[int], results: list[Value], varying: Sequence[bool]
    ) -> list[Value]:
        taped = [Taped(self, x) if on else x for x, on in zip(results, varying)]
        outs = [x.index if on else 0 for x, on in zip(taped, varying)]
        self._entries.append((how, indices, outs, results))
        return taped

    def _by_jax(self, args: Sequence[Value], call: Call) -> list[Value]:
        if self._refs and any(id(x) in self._refs for x in args):
            return self._through_refs(args, call)
        primals, indices = self.split(args)
        with tracing.using_trace(self.parent):
            if not any(indices):
                return list(call(primals))
            by_jax = JaxVjp(call, primals, list(map(bool, indices)))
        return self._note(by_jax, indices, by_jax.results, by_jax.varying)

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Value], params: Params
    ) -> PyTree:
        if not tracing.is_high(primitive, args, params):
            return super().process_primitive(primitive, args, params)
        results = self._by_jax(args, lambda xs: jaxprs.bind(primitive, xs, params))
        return results if primitive.multiple_results else results[0]

    def run_as_it_is(
        self, primitive: Primitive, args: Sequence[Value], params: Params
    ) -> list[Value]:
        body = jaxprs.call_body(primitive.name, params)
        if any(id(x) in self._refs for x in getattr(body, "consts", ())):
            with tracing.using_trace(self):
                return tracing.evaluate(body, args, tracing.bind_equation)
        if primitive.ref_primitive:
            return self._make_or_free_ref(primitive, args, params)
        return self._by_jax(args, lambda xs: jaxprs.bind(primitive, xs, params))

    def _make_or_free_ref(
        self, primitive: Primitive, args: Sequence[Value], params: Params
    ) -> list[Value]:
        """As in JAX, derivatives go through the refs that are made under `grad`, and no others."""
        with tracing.using_trace(self.parent):
            results = jaxprs.bind(primitive, self.split(args)[0], params)
            if results and tracing.is_ref(ref := results[0]):
                self._refs[id(ref)] = ref, args[0] if args else ref[...]
            elif id(args[0]) in self._refs:
                return [self._refs.pop(id(args[0]))[1]][: len(results)]
        return results

    def _through_refs(self, args: Sequence[Value], call: Call) -> list[Value]:
        """Have JAX differentiate a call on fresh refs, from their old values to their new ones."""
        held = {id(x): self._refs[id(x)] for x in args if id(x) in self._refs}

        def pure(values: list[Value]) -> list[Value]:
            fresh = dict(zip(held, map(jax.new_ref, values[len(args) :])))
            results = call([fresh.get(id(arg), x) for arg, x in zip(args, values)])
            return [*results, *(ref[...] for ref in fresh.values())]

        values = [None if id(x) in held else x for x in args]
        results = self._by_jax([*values, *(value for _, value in held.values())], pure)
        count = len(results) - len(held)
        with tracing.using_trace(self.parent):
            for (ref, _), value in zip(held.values(), results[count:]):
                ref[...] = self.split([value])[0][0]
                self._refs[id(ref)] = ref, value
        return results[:count]

    def stage_value(self, x: Value) -> PyTree:
        return x if type(x) is Taped else self.session.trace.stage_value(x)  # type: ignore[attr-defined]

    def custom_call(
        self,
        primitive: Primitive,
        functions: Sequence[WrappedFun],
        args: Sequence[Value],
        params: Params,
    ) -> PyTree:
        if not any(self.split(args)[1]) and self._refs.keys().isdisjoint(map(id, args)):
            return self.parent.custom_call(primitive, functions, args, params)

        def call(values: list[Value]) -> list[Value]:
            return tracing.call_custom(tracing.state.trace, primitive, functions, values, **params)

        return self._by_jax(args, call)

    def backward(
        self, outputs: Sequence[Value], seeds: Sequence[Value], inputs: Sequence[Taped]
    ) -> list[Value]:
        """The cotangents of `inputs`, given those of `outputs`. `jacrev` maps it over seeds."""
        trace, totals = tracing.state.trace, dict[int, Value]()
        apply = trace.apply if isinstance(trace, RecordingTrace) else _bind
        for index, seed in zip(self.split(outputs)[1], seeds):
            if index:
                totals[index] = _add(apply, totals[index], seed, None) if index in totals else seed
        pairs: list[tuple[Value, Value]] = []  # By address, each tensor and its cotangent.
        while self._entries:
            how, ins, outs, results = self._entries.pop()
            cotangents = [totals.pop(index, None) for index in outs]
            present = [ct for ct in cotangents if ct is not None]
            if not present:
                continue
            own = how.own if type(how) is JaxVjp else results
            pairs += _links(zip(own, cotangents))
            detail = derivative_of(results[0])
            parts: Iterable[tuple[int, Value]]
            if isinstance(how, JaxVjp):
                parts = how.pull_back(cotangents)
            else:
                op, active, primals = how
                back = _op_derivatives.vjp_of(
                    op, active, tuple([ct is not None for ct in cotangents])
                )
                if not back.reached:
                    continue
                operands = [*primals, *results, *present]
                if self.session.rescued:
                    operands = list(map(self._undeleted, operands))
                parts = zip(back.reached, apply(back.op, operands, detail))
            for position, part in parts:
                if (index := ins[position]) in totals:
                    part = _add(apply, totals[index], part, detail)
                totals[index] = part
        found = [
            totals[x.index] if x.index in totals else tracing.zero_cotangent(x) for x in inputs
        ]
        # An array that is two of the arguments has two cotangents, and neither is its gradient.
        uses = collections.Counter(id(x.primal) for x in inputs)
        pairs += _links((x.primal, ct) for x, ct in zip(inputs, found) if uses[id(x.primal)] == 1)
        losses, indices = self.split(outputs)
        # An inner gradient, as in a penalty, is only a part of what the step differentiates.
        is_own = trace is self.parent and self.session.differentiating == 1
        if self.session.pending is not None and is_own and any(indices):
            self.session.pending.segment.notes.append(Links(address(beneath(losses[0])[0]), pairs))
        return found

    def _undeleted(self, x: Value) -> PyTree:
        """JAX keeps only what a derivative needs, so a program may delete what the tape holds."""
        lazy = type(x) is LazyArray
        if (pair := self.session.rescued.get(id(x._real if lazy else x))) is None:
            return x
        return lazy_array(x.aval, x._segment, x._slot, whole(pair[1])) if lazy else whole(pair[1])


def _bind(op: Op, args: Sequence[Value], detail: object) -> list[Value]:
    return tracing.evaluate(op.jaxpr, args, tracing.bind_equation)


def _add(apply: Function, a: Value, b: Value, detail: object) -> PyTree:
    op = _interning.for_primitive(tracing.add_cotangents, (a, b), {})
    return apply(op, (a, b), detail)[0] if op else tracing.add_cotangents.bind(a, b)


def _links(pairs: Iterable[tuple[Value, Value]]) -> list[tuple[Address, Address]]:
    """The addresses of tensors and their cotangents, where `vmap` has laid both out alike."""
    found = []
    for x, ct in pairs:
        if type(x) is LazyArray and type(ct) is LazyArray:
            found.append((address(x), address(ct)))
        elif x is not None and ct is not None:
            (x, axes), (ct, ct_axes) = beneath(x), beneath(ct)
            if axes == ct_axes:
                found.append((address(x), address(ct)))
    return found


_IMMUTABLE = LazyArray, float, int, jax.Array


def vjp(
    fun: Function, primals: PyTree, is_grad: bool, has_aux: bool = False, **options: object
) -> PyTree:
    """What `jax.vjp` gives `grad` or `jacrev`, or None when the call is better left to JAX."""
    parent = tracing.state.trace
    if not isinstance(parent, RecordingTrace) or options or _interning.context() is None:
        return None
    leaves, tree = jax.tree.flatten(primals)
    for x in leaves:
        aval = jaxprs.typeof(x)
        if not tracing.is_array_type(aval) or not jax.dtypes.issubdtype(aval.dtype, np.floating):
            return None
    session, tape = parent.session, Tape(parent)
    if is_outermost := not session.differentiating:
        session.begin_gradient(RUNTIME.sites.here())
        session.rescued.clear()
    inputs = [Taped(tape, tape.stage_value(x)) for x in leaves]
    if is_grad and is_outermost:
        tape.unread = tuple([jaxprs.typeof(beneath(x.primal)[0]) for x in inputs])
    session.differentiating += 1
    try:
        with tracing.using_trace(tape):
            out = fun(*jax.tree.unflatten(tree, inputs))
    finally:
        session.differentiating -= 1
        tape.invalidate()
    if has_aux and not (isinstance(out, list | tuple) and len(out) == 2):
        raise TypeError(
            "expected function with aux output to return a two-element tuple, "
            f"but got type {type(out)} with value {out!r}"
        )
    outputs = jax.tree.leaves(out[0] if has_aux else out)

    def pullback(seeds: PyTree) -> PyTree:
        session.differentiating += 1
        try:
            return jax.tree.unflatten(tree, tape.backward(outputs, jax.tree.leaves(seeds), inputs))
        finally:
            session.differentiating -= 1
            if not session.differentiating:
                session.rescued.clear()

    plain = jax.tree.map(lambda x: tape.split([x])[0][0], out)
    return (plain[0], pullback, plain[1]) if has_aux else (plain, pullback)
