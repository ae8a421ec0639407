"""`trace`: the graph of a function, without running it."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs, patches, tracing
from .._source import Origin, argument_names, leaf_names
from ..errors import ArgumentTypeError
from ._arguments import is_array
from ._build import Recorder
from ._graph import Graph

# Python numbers are inputs, as under `jit`, unless the function needs their values.
_NUMBERS: tuple[tuple[type, ...], ...] = (bool, int, float, complex), (float, complex), ()


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The `Graph` of `fn` for arguments like these. Nothing is computed.

    Arrays and `jax.ShapeDtypeStruct`s, whose sizes may be symbolic, become inputs. Strings,
    functions and other objects are fixed in the graph, and so are numbers that `fn` branches on.
    """
    if not callable(fn):
        raise ArgumentTypeError(
            f"`trace` takes a function and its arguments, not {type(fn).__name__}. "
            "For the history of a lazy array, use `graph_of`."
        )
    leaves = jax.tree.leaves((args, kwargs))
    attempts = [
        {i: x for i, x in enumerate(leaves) if not (is_array(x) or isinstance(x, numbers))}
        for numbers in _NUMBERS
    ]
    for fixed in attempts:
        if len(fixed) == len(attempts[-1]):
            break
        try:
            return _trace(fn, args, kwargs, fixed)
        except (
            TypeError,
            ValueError,
            IndexError,
        ):  # A tracer met Python code, or a static argument.
            continue
    return _trace(fn, args, kwargs, attempts[-1])


def _trace(
    fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], fixed: Mapping[int, Any]
) -> Graph:
    leaves, in_tree = jax.tree.flatten((args, kwargs))
    free = [i for i in range(len(leaves)) if i not in fixed]
    out_trees, fixed_results = [], {}

    def flat(*values: Any) -> list[Any]:
        given = {**fixed, **dict(zip(free, values))}
        args, kwargs = jax.tree.unflatten(in_tree, [given[i] for i in range(len(leaves))])
        results, out_tree = jax.tree.flatten(fn(*args, **kwargs))
        out_trees.append(out_tree)
        for i, result in enumerate(results):
            if not (is_array(result) or jax.export.is_symbolic_dim(result)):
                fixed_results[i] = result
        return [result for i, result in enumerate(results) if i not in fixed_results]

    with patches.nested_compiler_options.applied():
        jaxpr = jax.make_jaxpr(flat)(*(leaves[i] for i in free))
    # The owner of a captured NumPy array may write to it later.
    jaxpr = jaxprs.map_constants(tracing.host_copy, {"jaxpr": jaxpr}, {})["jaxpr"]
    recorder, names = Recorder(), argument_names(fn, args, kwargs)
    inputs = [recorder.input(names[i], aval) for i, aval in zip(free, jaxpr.in_avals)]
    results = recorder.operation(jaxpr, inputs, Origin(), own_frames=True)
    if jaxprs.open_jaxpr(jaxpr)[1]:
        recorder.suggest_constants(dict(_captured(fn)))
    graph = recorder.finish(results, out_trees[0], in_tree=in_tree)
    return dataclasses.replace(graph, fixed_arguments=fixed, fixed_results=fixed_results)


def _captured(fn: Any) -> Iterator[tuple[int, str]]:
    """The `id` and the name of each array that a function or a model refers to."""
    holders = {"": getattr(fn, "__self__", fn)}
    if inspect.isfunction(inner := inspect.unwrap(fn)):
        holders |= {
            n: inner.__globals__[n] for n in inner.__code__.co_names if n in inner.__globals__
        }
        for variable, cell in zip(inner.__code__.co_freevars, inner.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The variable is not yet assigned.
                holders[variable] = cell.cell_contents
    for variable, holder in holders.items():
        with contextlib.suppress(TypeError, ValueError):  # A dict's keys cannot be sorted.
            for name, leaf in zip(leaf_names(variable, holder), jax.tree.leaves(holder)):
                if name and isinstance(leaf, jax.Array | np.ndarray):
                    yield id(leaf), name
