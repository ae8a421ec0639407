"""Calling a graph as a JAX function: checking its arguments, compiling it and exporting it."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from .._compat import PyTree, Value, jaxprs
from .._display import plural
from ..errors import ArgumentTypeError, UnavailableError, UsageError
from . import _store
from ._excerpt import Excerpt, excerpt_in
from ._graph import Graph
from ._interpret import Tap, evaluate
from ._ir import Body, Missing, Node, Tensor, describe_type
from ._symbolic import Sized, refuse_empty_extremes, solve_sizes


def call(graph: Graph, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
    values = flatten_arguments(graph, args, kwargs)
    if not args and not kwargs and any(map(excerpt_in, graph.body.nodes)):
        results, _ = evaluate(graph.body, values, tap=_AsRecorded())
    else:
        results = graph.compiled(*values)
    given = jax.tree.leaves((args, kwargs))
    for position, value in graph.fixed_results.items():
        if given and position in graph.returned_arguments:
            argument = given[graph.returned_arguments[position]]
            value = value if argument is ... else argument
        results.insert(position, value)
    return jax.tree.unflatten(graph.out_tree, results)


class _AsRecorded(Tap):
    """On its recorded arguments, a loaded graph reads only the elements that were saved."""

    def opens(self, node: Node) -> bool:
        return node.effectful

    def override(self, node: Node, args: Sequence[Value]) -> Sequence[Value] | None:
        return [excerpt.on_device()] if (excerpt := excerpt_in(node)) else None


def compile_body(body: Body) -> jax.stages.Wrapped:
    """A body as a jitted function, which checks its arguments whenever it is traced."""
    inputs = [node.outputs[0] for node in body.parameters]
    names = [node.name for node in body.parameters]

    def graph(*values: Value) -> list[Value]:
        sizes = solve_sizes(inputs, [getattr(x, "shape", ()) for x in values], names)
        refuse_empty_extremes(body, sizes)
        tensors = (tensor for node in body.nodes for tensor in node.outputs)
        symbolic = sizes or any(jax.export.is_symbolic_dim(n) for t in tensors for n in t.shape)
        args = list(map(_conform, inputs, values))
        return evaluate(body, args, tap=Sized(sizes) if symbolic else None)[0]

    return jax.jit(graph)


def export(graph: Graph, platforms: Sequence[str] | None) -> jax.export.Exported:
    specs = [
        jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.aval.weak_type) for t in graph.inputs
    ]
    if graph.fixed_arguments or graph.fixed_results:
        return jax.export.export(graph.compiled, platforms=platforms)(*specs)
    args, kwargs = jax.tree.unflatten(graph.in_tree, specs)
    return jax.export.export(jax.jit(graph.__call__), platforms=platforms)(*args, **kwargs)


def is_array(value: object) -> bool:
    """Whether JAX can trace a value, Python's numbers aside."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    kinds = jax.Array, jax.ShapeDtypeStruct, jaxprs.Tracer, jaxprs.Ref
    return isinstance(value, kinds) or hasattr(type(value), "aval")


def flatten_arguments(
    graph: Graph, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> list[Value]:
    """One value for each of the graph's inputs."""
    if not args and not kwargs and graph.arguments is not None:
        for tensor, value in zip(graph.inputs, graph.arguments):
            if isinstance(value, Missing) and not isinstance(value, Excerpt):
                raise UnavailableError(f"{tensor.name} is unavailable: {value.reason}")
        return [x.on_device() if isinstance(x, Excerpt) else x for x in graph.arguments]
    leaves, tree = jax.tree.flatten((args, kwargs))
    if tree != graph.in_tree and not _matches_loaded(graph, tree):
        raise ArgumentTypeError(_mismatch(graph, tree))
    for position, fixed in graph.fixed_arguments.items():
        given = leaves[position]
        if given is not fixed and given is not ... and (is_array(given) or given != fixed):
            raise UsageError(
                f"This graph was traced with {fixed!r:.80} where it is now given {given!r:.80}. "
                "That argument is fixed in the graph, so trace the function again to change it. "
                "`...` stands for the value that it was traced with."
            )
    values = [leaf for i, leaf in enumerate(leaves) if i not in graph.fixed_arguments]
    for tensor, value in zip(graph.inputs, values):
        if not (is_array(value) or isinstance(value, int | float | complex)):
            raise ArgumentTypeError(
                f"{tensor.node.name} must be an array, {tensor.type}, not {type(value).__name__}."
            )
    return values


def _matches_loaded(graph: Graph, tree: jax.tree_util.PyTreeDef) -> bool:
    """A graph from a file knows the shapes of its arguments' classes, but not the classes."""
    return graph.sources is not None and _store.decode(_store.encode(tree)) == graph.in_tree


def _mismatch(graph: Graph, tree: jax.tree_util.PyTreeDef) -> str:
    (wanted, keywords), (given, named) = graph.in_tree.children(), tree.children()
    names = [tensor.node.name for tensor in graph.inputs]
    inputs = f"Its inputs are {', '.join(names[:8]) or 'none'}{', …' * (len(names) > 8)}."
    count, got = len(wanted.children()), len(given.children())
    if count != got:
        return (
            f"This graph takes {count} positional {plural(count, 'argument')}, not {got}. {inputs}"
        )
    pairs = [(f"Argument {i}", *p) for i, p in enumerate(zip(wanted.children(), given.children()))]
    what, old, new = next(p for p in [*pairs, ("The keywords", keywords, named)] if p[1] != p[2])
    return f"{what} of this graph must have the structure {old!s:.300}, not {new!s:.300}. {inputs}"


def _conform(tensor: Tensor, value: Value) -> Value:
    """An argument in its input's dtype, which Python's numbers take on and arrays must have."""
    aval = jaxprs.typeof(value)
    if tensor.is_ref != isinstance(aval, jaxprs.AbstractRef):
        wanted = "a ref, from `jax.new_ref`" if tensor.is_ref else "an array, not a ref"
        raise ArgumentTypeError(f"{tensor.node.name} must be {wanted}.")
    if tensor.dtype is None or tensor.is_ref:
        return value
    if aval.dtype != tensor.dtype:
        if not aval.weak_type or jax.numpy.result_type(value, tensor.dtype) != tensor.dtype:
            raise ArgumentTypeError(
                f"{tensor.node.name} must be {tensor.type}, not {describe_type(aval)}. "
                f"Convert it with `.astype('{tensor.dtype}')`, or trace the function again."
            )
        value = jax.lax.convert_element_type(value, tensor.dtype)
    return jaxprs.with_weak_type(value, tensor.aval)
