"""A graph as a JAX function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from .._compat import jaxprs
from ..errors import ArgumentTypeError, UnavailableError
from ._ir import CONSTANT, IDENTITY, Body, Branch, Call, Loop, Missing, Node, Tensor

if TYPE_CHECKING:
    from ._graph import Graph

Apply = Callable[[Node, Sequence[Any]], Sequence[Any]]


def call(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args and not kwargs and graph.arguments is not None:
        leaves = list(graph.arguments)
        for tensor, leaf in zip(graph.inputs, leaves):
            if isinstance(leaf, Missing):
                raise UnavailableError(f"{tensor.name} is unavailable: {leaf.reason}")
    else:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree != graph.in_tree:
            raise ArgumentTypeError(f"This graph takes {graph.in_tree}, but was given {tree}.")
    return jax.tree.unflatten(graph.out_tree, run_body(graph.body, leaves))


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
        return node.stored or ()
    if node.op == IDENTITY:
        return args
    with node.context.manager if node.context else contextlib.nullcontext():
        if isinstance(inner, Loop):
            return _run_loop(inner, args, apply)
        if isinstance(inner, Branch):
            branches = [lambda *xs, body=body: run_body(body, xs, apply) for body in inner.bodies]
            return jax.lax.switch(args[0], branches, *args[1:])
        if isinstance(inner, Call) and (node.primitive is None or (apply and node.effectful)):
            return run_body(inner.body, args, apply)
        return jaxprs.bind(node.primitive, args, node.params)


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
