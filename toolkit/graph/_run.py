"""A graph as a JAX function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from .._compat import jaxprs
from ._arguments import conform, flatten_arguments, solve_sizes
from ._excerpt import excerpt_in, refuse_other_indices
from ._ir import CONSTANT, IDENTITY, Body, Branch, Call, Loop, Node, Shards, Tensor

if TYPE_CHECKING:
    from ._graph import Graph

Apply = Callable[[Node, Sequence[Any]], Sequence[Any]]


def call(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = flatten_arguments(graph, args, kwargs)
    if not args and not kwargs and any(map(excerpt_in, graph.body.nodes)):
        results = run_body(graph.body, values, _as_recorded)
    else:
        results = graph.compiled(*values)
    given = jax.tree.leaves((args, kwargs))
    for position, value in graph.fixed_results.items():
        if given and position in graph.returned_arguments:
            argument = given[graph.returned_arguments[position]]
            value = value if argument is ... else argument
        results.insert(position, value)
    return jax.tree.unflatten(graph.out_tree, results)


def _as_recorded(node: Node, args: Sequence[Any]) -> Sequence[Any]:
    """On its recorded arguments, a loaded graph reads only the elements that were saved."""
    return [excerpt.on_device()] if (excerpt := excerpt_in(node)) else apply_node(node, args)


def compile_body(body: Body) -> jax.stages.Wrapped:
    """A body as a jitted function, which checks its arguments whenever it is traced."""
    inputs = [node.outputs[0] for node in body.parameters]
    names = [node.name for node in body.parameters]

    def graph(*values: Any) -> list[Any]:
        from ._symbolic import Sized

        sizes = solve_sizes(inputs, [getattr(x, "shape", ()) for x in values], names)
        tensors = (tensor for node in body.nodes for tensor in node.outputs)
        symbolic = sizes or any(jax.export.is_symbolic_dim(n) for t in tensors for n in t.shape)
        return run_body(
            body, list(map(conform, inputs, values)), Sized(sizes) if symbolic else None
        )

    return jax.jit(graph)


def export(graph: Graph, platforms: Sequence[str] | None) -> jax.export.Exported:
    specs = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.aval.weak_type) for t in graph.inputs
    ]
    if graph.fixed_arguments or graph.fixed_results:
        return jax.export.export(graph.compiled, platforms=platforms)(*specs)
    args, kwargs = jax.tree.unflatten(graph.in_tree, specs)
    return jax.export.export(jax.jit(graph.__call__), platforms=platforms)(*args, **kwargs)


def run_body(body: Body, args: Sequence[Any], apply: Apply | None = None) -> list[Any]:
    """The results of a body. `apply` stands in for `apply_node`."""
    values: dict[Tensor, Any] = {node.outputs[0]: x for node, x in zip(body.parameters, args)}
    for node in body.nodes[len(body.parameters) :]:
        results = (apply or apply_node)(node, [values[tensor] for tensor in node.inputs])
        values.update(zip(node.outputs, results))
    return [values[tensor] for tensor in body.results]


def apply_node(node: Node, args: Sequence[Any], apply: Apply | None = None) -> Sequence[Any]:
    """The outputs of one node, with its effects. `apply` runs the nodes of its bodies."""
    inner = node.inner
    if node.op == CONSTANT:
        if excerpt := excerpt_in(node):
            if not excerpt.constant_indices:
                raise refuse_other_indices(node)
            return [excerpt.padded()]
        return node.stored or ()
    if node.op == IDENTITY:
        return args
    with node.context.manager if node.context else contextlib.nullcontext():
        if isinstance(inner, Loop):
            return _run_loop(inner, args, apply)
        if isinstance(inner, Branch):
            branches = [lambda *xs, body=body: run_body(body, xs, apply) for body in inner.bodies]
            return switch(node, branches, args)
        if isinstance(inner, Call | Shards) and (
            node.primitive is None or (apply and node.effectful)
        ):
            return run_body(inner.body, args, apply)
        return jaxprs.bind(node.primitive, args, node.params)


def switch(node: Node, branches: Sequence[Callable[..., Any]], args: Sequence[Any]) -> Any:
    """Run one of `branches`, which stand for a node's bodies, on all its inputs but the first.

    Those of `lax.platform_dependent` stay so, as one platform may be unable to compile another's.
    """
    if (platforms := node.params.get("branches_platforms")) is None:
        return jax.lax.switch(args[0], branches, *args[1:])
    named = {name: fn for names, fn in zip(platforms, branches) for name in names or ["default"]}
    return jax.lax.platform_dependent(*args[1:], **named)


def _run_loop(loop: Loop, args: Sequence[Any], apply: Apply | None) -> list[Any]:
    test_consts, consts, start, scanned = loop.split(args)
    if test := loop.test:
        return jax.lax.while_loop(
            lambda carry: run_body(test, [*test_consts, *carry], apply)[0],
            lambda carry: run_body(loop.body, [*consts, *carry], apply),
            start,
        )

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run_body(loop.body, [*consts, *carry, *row], apply)
        return results[: loop.carries], results[loop.carries :]

    carry, stacked = jax.lax.scan(step, start, scanned, loop.length, loop.reverse)
    return [*carry, *stacked]
