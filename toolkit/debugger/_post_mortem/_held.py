"""The arrays that an object holds, whether or not JAX knows it as a pytree."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Iterator, MappingView

import jax

from ..._compat import PyTree, jaxprs
from ..._source import leaf_names

_MOST_OBJECTS = 20_000
_MOST_DEPTH = 3  # Of attributes of objects that are not pytrees.
_OPAQUE = type | types.ModuleType | types.FunctionType | Iterator | MappingView | BaseException


def held_arrays(name: str, holder: object) -> Iterator[tuple[str, jax.Array]]:
    """Each concrete array in a variable, with its path. The nearest come first."""
    queue, seen = collections.deque([(name, holder, 0)]), dict[int, object]()
    while queue and len(seen) < _MOST_OBJECTS:
        path, item, depth = queue.popleft()
        if id(item) in seen or isinstance(item, _OPAQUE):
            continue
        seen[id(item)] = item
        if isinstance(array := _array_in(item), jax.Array):
            if not isinstance(array, jaxprs.Tracer) and not array.is_deleted():
                yield path, array
        elif parts := _leaves(path, item):
            queue.extend((inner, part, depth) for inner, part in parts)
        elif depth < _MOST_DEPTH:
            queue.extend((f"{path}/{key}", part, depth + 1) for key, part in _attributes(item))


def unwrapped(tree: PyTree) -> PyTree:
    """A tree in which each Keras variable is its array, and each Keras layer a dict of those."""

    def unwrap(leaf: object) -> PyTree:
        if variables := _keras_variables(leaf):
            return {path: _array_in(variable) for path, variable in variables}
        return _array_in(leaf)

    wraps = any(unwrap(leaf) is not leaf for leaf in jax.tree.leaves(tree))
    return jax.tree.map(unwrap, tree) if wraps else tree


def _array_in(item: object) -> object:
    """The array that an object stands for, or else the object."""
    if not isinstance(item, jax.Array) and hasattr(type(item), "__jax_array__"):
        with contextlib.suppress(Exception):  # Keras's has no value until it is built.
            return item.__jax_array__()  # type: ignore[attr-defined]
    return item


def _leaves(path: str, item: object) -> list[tuple[str, object]]:
    with contextlib.suppress(Exception):  # Such as keys with no order, or a list that holds itself.
        if not jax.tree_util.all_leaves([item]):
            return list(zip(leaf_names(path, item), jax.tree.leaves(item)))
    return []


def _keras_variables(item: object) -> list[tuple[str, object]]:
    if not any(kind.__module__.startswith("keras.") for kind in type(item).__mro__):
        return []
    return [(variable.path, variable) for variable in getattr(item, "variables", ())]


def _attributes(item: object) -> list[tuple[str, object]]:
    with contextlib.suppress(Exception):  # Any of the user's objects can be here.
        if isinstance(item, types.MethodType):
            return [("self", item.__self__)]
        return _keras_variables(item) or list(vars(item).items())
    return []
