"""The arrays in any object: a pytree, an instance of a user's class, or a Keras model."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator, MappingView
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from ._files import is_user_file
from ._paths import KeyPath, is_flax_variable

MOST_LEAVES = 10_000  # In one variable. The rest of a larger one goes unnamed.


class KerasWeight:
    """A key that leads from a Keras model to one of its arrays. It reads as that weight's path."""

    def __init__(self, variable: Any) -> None:
        self._variable, self._path = weakref.ref(variable), str(variable.path)

    def value(self) -> object:
        return getattr(self._variable(), "_value", None)  # `.value` may cast it, or create it.

    def __str__(self) -> str:
        return self._path


def held_leaves(value: object) -> Iterator[tuple[KeyPath, int, object]]:
    """Each leaf, after its path and the number of that path's last keys that open a Flax box."""
    visits, seen = itertools.count(), set[int]()

    def stops(node: Any) -> bool:
        long = type(node) in (list, tuple, dict) and len(node) > MOST_LEAVES
        return long or next(visits) > MOST_LEAVES or _is_box(type(node), node, boxes)

    boxes: dict[type, bool] = {}
    pending: list[tuple[KeyPath, object]] = [((), value)]
    for outer, tree in pending:
        for path, leaf in flatten(tree, stops):
            path = (*outer, *path)
            if boxes.get(type(leaf)):
                yield from (((*path, *keys), len(keys), x) for keys, x in flatten(leaf))
            elif issubclass(type(leaf), jax.Array) or id(leaf) in seen:
                yield path, 0, leaf
            elif weights := _keras_weights(leaf):
                yield from (((*path, key), 0, key.value()) for key in weights)
            elif _is_users_object(leaf) and len(pending) < MOST_LEAVES:
                seen.add(id(leaf))
                pending += [((*path, GetAttrKey(name)), x) for name, x in vars(leaf).items()]
            else:
                yield path, 0, leaf


def flatten(
    tree: object, is_leaf: Callable[[object], bool] = lambda node: False
) -> list[tuple[KeyPath, object]]:
    """The leaves of any object, with their paths. What JAX cannot flatten has none."""

    def stop(node: object) -> bool:
        return is_leaf(node) or isinstance(node, Iterator | MappingView)  # JAX warns about these.

    with contextlib.suppress(Exception):  # Such as keys with no order, or a list that holds itself.
        return jax.tree.leaves_with_path(tree, is_leaf=stop)
    return []


def _is_box(kind: type, node: object, known: dict[type, bool]) -> bool:
    if kind not in known:
        known[kind] = is_flax_variable(node)
    return known[kind]


def _keras_weights(value: Any) -> list[KerasWeight]:
    keras = sys.modules.get("keras")
    if isinstance(layer := getattr(keras, "Layer", None), type) and issubclass(type(value), layer):
        with contextlib.suppress(Exception):  # Its `__init__` may still be running.
            return [KerasWeight(variable) for variable in value.variables]
    return []


def _is_users_object(value: object) -> bool:
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    if not kind.__dictoffset__ or issubclass(kind, type | types.ModuleType | types.FunctionType):
        return False
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return is_user_file(file) if file else module is None or kind.__module__ == "__main__"
