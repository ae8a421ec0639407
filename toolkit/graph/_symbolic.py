"""Running a graph that has symbolic sizes, at the sizes that one call's arguments give them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from .._compat import Function, Jaxpr, PyTree, Value, jaxprs, shapes
from ..errors import UsageError
from ._build import Recorder
from ._interpret import Tap, apply_node, evaluate
from ._ir import Body, Branch, Call, Loop, Node, Tensor, is_float, walk

Size: TypeAlias = Any  # A whole number, or one of JAX's symbolic expressions.


def solve_sizes(
    tensors: Sequence[Tensor], given: Sequence[Sequence[Size]], labels: Sequence[str]
) -> dict[str, Size]:
    """The values of the symbols at which `tensors` have the `given` shapes."""
    sizes: dict[str, Size] = {}
    pending = [pair for t, shape in zip(tensors, given) for pair in zip(t.shape, shape)]
    while solvable := [p for p in pending if len(shapes.symbols(p[0]) - sizes.keys()) == 1]:
        size, actual = min(solvable, key=lambda pair: len(str(pair[0])))  # The simplest.
        (symbol,) = shapes.symbols(size) - sizes.keys()
        at_one, at_two = (shapes.evaluate(size, {**sizes, symbol: n}) for n in (1, 2))
        sizes[symbol] = (actual - at_one) // (at_two - at_one or 1) + 1
    for tensor, shape, label in zip(tensors, given, labels):
        symbols = set().union(*map(shapes.symbols, tensor.shape))
        known = ", ".join(f"{s} = {sizes[s]}" for s in sorted(symbols & sizes.keys()))
        if len(shape) == len(tensor.shape) and not symbols <= sizes.keys():
            raise UsageError(f"{label} is {tensor.type}, and no shape settles those symbols.")
        negative = any(isinstance(sizes.get(s), int) and sizes[s] < 0 for s in symbols)
        wanted = (shapes.evaluate(size, sizes) for size in tensor.shape)
        if len(shape) != len(tensor.shape) or negative or tuple(wanted) != tuple(shape):
            hint = f", with {known}" if known else ""
            raise UsageError(f"{label} must be {tensor.type}{hint}, but has shape {tuple(shape)}.")
        for size in filter(shapes.symbols, tensor.shape):
            for constraint in shapes.broken_constraints(size, sizes):
                raise UsageError(f"{label} has {known}, which breaks `{constraint}`.")
    return sizes


def refuse_empty_extremes(body: Body, sizes: Mapping[str, Size]) -> None:
    """Raise, as JAX does, if a `max` or `min` with no `initial` would be taken over no element.

    JAX makes that test while tracing, when it takes every symbol to be at least 1.
    """
    if 0 not in sizes.values():
        return
    nodes = list(walk(body))
    read_by = {(tensor, node.op) for node in nodes for tensor in node.inputs}
    for node in nodes:
        if node.op not in ("reduce_max", "reduce_min"):
            continue
        has_initial = (node.outputs[0], node.op.removeprefix("reduce_")) in read_by
        lengths = (node.inputs[0].shape[axis] for axis in node.params["axes"])
        known = (length for length in lengths if shapes.symbols(length) <= sizes.keys())
        if not has_initial and any(shapes.evaluate(length, sizes) == 0 for length in known):
            raise UsageError(
                f"{node.name} has no value, since it reduces an empty axis of "
                f"{node.inputs[0].type}. Give the reduction an `initial`, or use a larger size."
            )


class Sized(Tap):
    """A tap that puts values in place of symbols, in each operation's parameters."""

    def __init__(self, sizes: Mapping[str, Size]) -> None:
        super().__init__()
        self._sizes = sizes

    def length(self, node: Node, loop: Loop) -> int | None:
        return self._fill(loop.length)

    def override(self, node: Node, args: Sequence[Value]) -> Sequence[Value] | None:
        if isinstance(node.inner, Loop | Branch):
            return None
        if node.has_custom_rule:
            return self._with_rule(node)(*args)
        if isinstance(node.inner, Call):
            return self._run(node.inner.body, *args)
        if node.op == "dim_as_value":
            size = self._fill(node.params["dim"])
            return [jaxprs.with_weak_type(jnp.array(size), node.outputs[0].aval)]
        params = {name: self._fill(value) for name, value in node.params.items()}
        return apply_node(dataclasses.replace(node, params=params), args)

    def _run(self, body: Body, *args: Value) -> list[Value]:
        return evaluate(body, args, tap=self)[0]

    def _fill(self, value: Any) -> Any:
        """A parameter of a primitive, at these sizes."""
        if unknown := shapes.symbols(value) - self._sizes.keys():
            raise UsageError(
                f"No input of this graph has the size {min(unknown)}, so it cannot be known. "
                "Feed a tensor whose shape has it."
            )
        if jax.export.is_symbolic_dim(value):
            return shapes.evaluate(value, self._sizes)
        if isinstance(value, jaxprs.ShapedArray):
            return value.update(shape=self._fill(value.shape))
        if type(value) in (tuple, list):
            return type(value)(map(self._fill, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self._fill, value))
        if jaxprs.is_jaxpr(value):
            avals = [var.aval for var in jaxprs.open_jaxpr(value)[0].invars]
            if any(shapes.symbols(size) for aval in avals for size in getattr(aval, "shape", ())):
                closed = jax.make_jaxpr(self._function(value))(*self._fill(avals))
                return closed if isinstance(value, type(closed)) else closed.jaxpr
        return value

    def _function(self, jaxpr: Jaxpr) -> Function:
        recorder = Recorder()
        inputs = [recorder.input("x", var.aval) for var in jaxprs.open_jaxpr(jaxpr)[0].invars]
        body = recorder.finish(recorder.operation(jaxpr, inputs), None).body
        return functools.partial(self._run, body)

    def _with_rule(self, node: Node) -> Function:
        """A call whose derivative is its rule, traced at the symbolic sizes and then filled in."""
        consts = node.params.get("num_consts", 0)
        ins = [i for i, t in enumerate(node.inputs) if is_float(t) and i >= consts]
        avals = [tensor.aval for tensor in node.inputs]

        def primal(*args: Value) -> list[Value]:
            return self._run(node.bodies[0], *args)

        def varying(args: Sequence[Value]) -> Function:
            def call(*floats: Value) -> list[Value]:
                values = {**dict(enumerate(args)), **dict(zip(ins, floats))}
                return jaxprs.bind(node.primitive, list(values.values()), node.params)

            return call

        def at_sizes(rule: Function, symbolic: PyTree, *args: PyTree) -> PyTree:
            jaxpr, types = jax.make_jaxpr(rule, return_shape=True)(*symbolic)
            results = self._function(jaxpr)(*jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(types), results)

        def push(args: Sequence[Value], tangents: Sequence[Value]) -> PyTree:
            return jax.jvp(varying(args), [args[i] for i in ins], list(tangents))

        def pull(args: Sequence[Value], cotangents: Sequence[Value]) -> PyTree:
            return jax.vjp(varying(args), *(args[i] for i in ins))[1](list(cotangents))

        def tangent_rule(args: Sequence[Value], tangents: Sequence[Value]) -> PyTree:
            symbolic = avals, [avals[i] for i in ins]
            return at_sizes(push, symbolic, args, [tangents[i] for i in ins])

        def cotangent_rule(args: Sequence[Value], cotangents: Sequence[Value]) -> PyTree:
            symbolic = avals, [tensor.aval.to_tangent_aval() for tensor in node.outputs]
            found = dict(zip(ins, at_sizes(pull, symbolic, args, cotangents)))
            return tuple(found.get(i) for i in range(len(args)))

        if node.primitive.name == "custom_jvp_call":
            forward = jax.custom_jvp(primal)
            forward.defjvp(tangent_rule)
            return forward
        reverse = jax.custom_vjp(primal)
        reverse.defvjp(lambda *args: (reverse(*args), args), cotangent_rule)
        return reverse
