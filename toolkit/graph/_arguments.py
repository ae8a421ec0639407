"""Checking the arguments of a graph, and finding what they make of its symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._compat import jaxprs, shapes
from .._display import plural
from ..errors import ArgumentTypeError, UnavailableError, UsageError
from ._excerpt import Excerpt
from ._ir import Missing, Tensor, describe_type

if TYPE_CHECKING:
    from ._graph import Graph


def is_array(value: Any) -> bool:
    """Whether JAX can trace a value, Python's numbers aside."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    kinds = jax.Array, jax.ShapeDtypeStruct, jaxprs.Tracer, jaxprs.Ref
    return isinstance(value, kinds) or hasattr(type(value), "aval")


def flatten_arguments(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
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


def _matches_loaded(graph: Graph, tree: Any) -> bool:
    """A graph from a file knows the shapes of its arguments' classes, but not the classes."""
    from . import _store

    return graph.sources is not None and _store.decode(_store.encode(tree)) == graph.in_tree


def _mismatch(graph: Graph, tree: Any) -> str:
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


def conform(tensor: Tensor, value: Any) -> Any:
    """An argument in its input's dtype, which Python's numbers take on and arrays must have."""
    aval = jaxprs.typeof(value)
    if is_ref(tensor) != isinstance(aval, jaxprs.AbstractRef):
        wanted = "a ref, from `jax.new_ref`" if is_ref(tensor) else "an array, not a ref"
        raise ArgumentTypeError(f"{tensor.node.name} must be {wanted}.")
    if tensor.dtype is None or is_ref(tensor):
        return value
    if aval.dtype != tensor.dtype:
        if not aval.weak_type or jax.numpy.result_type(value, tensor.dtype) != tensor.dtype:
            raise ArgumentTypeError(
                f"{tensor.node.name} must be {tensor.type}, not {describe_type(aval)}. "
                f"Convert it with `.astype('{tensor.dtype}')`, or trace the function again."
            )
        value = jax.lax.convert_element_type(value, tensor.dtype)
    return jaxprs.with_weak_type(value, tensor.aval)


def is_ref(tensor: Tensor) -> bool:
    return isinstance(tensor.aval, jaxprs.AbstractRef)


def solve_sizes(
    tensors: Sequence[Tensor], given: Sequence[Sequence[Any]], labels: Sequence[str]
) -> dict[str, Any]:
    """The values of the symbols at which `tensors` have the `given` shapes."""
    sizes: dict[str, Any] = {}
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
