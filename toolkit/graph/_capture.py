"""`trace`: the graph of a function, without running it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from .._compat import Function, PyTree, Value, jaxprs, patches, tracing
from .._source import argument_names, captured_variables, leaf_names, named_leaves
from ..errors import ArgumentTypeError
from ._build import Recorder
from ._graph import Graph
from ._run import is_array

# Python numbers are inputs, as under `jit`, unless the function needs their values.
_NUMBERS: tuple[tuple[type, ...], ...] = (bool, int, float, complex), (float, complex), ()


def trace(fn: Function, /, *args: PyTree, **kwargs: PyTree) -> Graph:
    """The `Graph` of `fn` for arguments like these. Nothing is computed.

    Arrays and `jax.ShapeDtypeStruct`s, whose sizes may be symbolic, become inputs. Strings,
    functions and other objects are fixed in the graph, and so are numbers that `fn` branches on.
    """
    if not callable(fn):
        raise ArgumentTypeError(
            f"`trace` takes a function and its arguments, not {type(fn).__name__}. "
            "For the history of a lazy array, use `graph_of`."
        )
    return trace_call(fn, args, kwargs)


def trace_call(
    fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], *, integers: bool = True
) -> Graph:
    """`trace`. Without `integers`, Python's integers and booleans are always fixed."""
    leaves = jax.tree.leaves((args, kwargs))
    attempts = [
        {i: x for i, x in enumerate(leaves) if not (is_array(x) or isinstance(x, numbers))}
        for numbers in _NUMBERS[not integers :]
    ]
    for fixed in attempts:
        if len(fixed) == len(attempts[-1]):
            break
        try:
            return _trace(fn, args, kwargs, fixed)
        except (TypeError, ValueError, IndexError, RuntimeError):
            continue  # A tracer met Python code, a static argument or a check of its type.
    return _trace(fn, args, kwargs, attempts[-1])


def _trace(
    fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], fixed: Mapping[int, object]
) -> Graph:
    leaves, in_tree = jax.tree.flatten((args, kwargs))
    free = [i for i in range(len(leaves)) if i not in fixed]
    out_trees, fixed_results, paths = [], {}, list[str]()

    def flat(*values: Value) -> list[Value]:
        given = {**fixed, **dict(zip(free, values))}
        args, kwargs = jax.tree.unflatten(in_tree, [given[i] for i in range(len(leaves))])
        results, out_tree = jax.tree.flatten(returned := fn(*args, **kwargs))
        out_trees.append(out_tree)
        for i, result in enumerate(results):
            if not (is_array(result) or jax.export.is_symbolic_dim(result)):
                fixed_results[i] = result
        paths[:] = [p for i, p in enumerate(leaf_names("", returned)) if i not in fixed_results]
        return [result for i, result in enumerate(results) if i not in fixed_results]

    with patches.nested_compiler_options.applied():
        jaxpr = jax.make_jaxpr(flat)(*(leaves[i] for i in free))
    # The owner of a captured NumPy array may write to it later.
    jaxpr = jaxprs.map_constants(tracing.host_copy, {"jaxpr": jaxpr}, {})["jaxpr"]
    recorder, names = Recorder(), argument_names(fn, args, kwargs)
    inputs = [recorder.input(names[i], aval) for i, aval in zip(free, jaxpr.in_avals)]
    results = recorder.operation(jaxpr, inputs, own_frames=True)
    if jaxprs.open_jaxpr(jaxpr)[1]:
        objects = [(names[i], x) for i, x in fixed.items()]
        recorder.suggest_constants(_arrays_in([*captured_variables(fn), *objects]))
    graph = recorder.finish(results, out_trees[0], in_tree=in_tree, paths=paths)
    return dataclasses.replace(graph, fixed_arguments=fixed, fixed_results=fixed_results)


def _arrays_in(variables: Iterable[tuple[str, object]]) -> dict[int, str]:
    """The name of each array that these variables hold, by the array's `id`."""
    arrays = named_leaves(variables, lambda x: isinstance(x, jax.Array | np.ndarray))
    return {id(array): name for name, array in arrays if name}
