"""Running a graph with symbolic sizes at the sizes of one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._compat import jaxprs, shapes
from ..errors import UsageError
from ._build import Recorder
from ._ir import Call, Loop, Node, Shards, is_float
from ._run import apply_node, run_body


@dataclasses.dataclass(frozen=True)
class Sized:
    """An `apply` for `run_body` that puts values in place of symbols."""

    sizes: Mapping[str, Any]

    def __call__(self, node: Node, args: Sequence[Any]) -> Sequence[Any]:
        inner, primitive = node.inner, node.primitive and node.primitive.name
        if primitive == "dim_as_value":
            size = self._fill(node.params["dim"])
            return [jaxprs.with_weak_type(jnp.array(size), node.outputs[0].aval)]
        if primitive in ("custom_jvp_call", "custom_vjp_call"):
            return self._with_rule(node)(*args)
        if isinstance(inner, Call):
            return run_body(inner.body, args, self)
        if isinstance(inner, Loop):
            node = dataclasses.replace(
                node, inner=dataclasses.replace(inner, length=self._fill(inner.length))
            )
        elif not inner or isinstance(inner, Shards):
            node = dataclasses.replace(
                node, params={k: self._fill(v) for k, v in node.params.items()}
            )
        return apply_node(node, args, self)

    def _fill(self, value: Any) -> Any:
        """A parameter of a primitive, at these sizes."""
        if unknown := shapes.symbols(value) - self.sizes.keys():
            raise UsageError(
                f"No input of this graph has the size {min(unknown)}, so it cannot be known. "
                "Feed a tensor whose shape has it."
            )
        if jax.export.is_symbolic_dim(value):
            return shapes.evaluate(value, self.sizes)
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

    def _function(self, jaxpr: Any) -> Callable[..., list[Any]]:
        recorder = Recorder()
        inputs = [recorder.input("x", var.aval) for var in jaxprs.open_jaxpr(jaxpr)[0].invars]
        body = recorder.finish(recorder.operation(jaxpr, inputs), None).body
        return lambda *args: run_body(body, args, self)

    def _with_rule(self, node: Node) -> Callable[..., list[Any]]:
        """A call whose derivative is its rule, traced at the symbolic sizes and then filled in."""
        consts = node.params.get("num_consts", 0)
        ins = [i for i, t in enumerate(node.inputs) if is_float(t) and i >= consts]
        avals = [tensor.aval for tensor in node.inputs]

        def primal(*args: Any) -> list[Any]:
            return run_body(node.bodies[0], args, self)

        def varying(args: Sequence[Any]) -> Callable[..., list[Any]]:
            def call(*floats: Any) -> list[Any]:
                values = {**dict(enumerate(args)), **dict(zip(ins, floats))}
                return jaxprs.bind(node.primitive, list(values.values()), node.params)

            return call

        def at_sizes(rule: Callable[..., Any], symbolic: Any, *args: Any) -> Any:
            jaxpr, types = jax.make_jaxpr(rule, return_shape=True)(*symbolic)
            results = self._function(jaxpr)(*jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(types), results)

        def push(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return jax.jvp(varying(args), [args[i] for i in ins], list(tangents))

        def pull(args: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            return jax.vjp(varying(args), *(args[i] for i in ins))[1](list(cotangents))

        def tangent_rule(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
            symbolic = avals, [avals[i] for i in ins]
            return at_sizes(push, symbolic, args, [tangents[i] for i in ins])

        def cotangent_rule(args: Sequence[Any], cotangents: Sequence[Any]) -> Any:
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
