"""Pytrees without their classes. A custom node becomes an `OrderedDict` of its children."""

from __future__ import annotations

import collections
import functools
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from ._archive import MOST_DEPTH, Json, too_large


def encode(structure: PyTreeDef, depth: int = 0) -> Json:
    if depth > MOST_DEPTH:
        raise too_large("A pytree", f"{MOST_DEPTH} levels of nesting")
    if (data := structure.node_data()) is None:
        return "*"
    kind, keys = data
    children = [encode(child, depth + 1) for child in structure.children()]
    if kind is type(None):
        return None
    if kind in (tuple, list):
        return {kind.__name__: children}
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return {"namedtuple": [kind.__name__, list(kind._fields), children]}
    if kind is dict and all(type(key) in (str, int) for key in keys):
        return {"dict": [list(keys), children]}
    return {"object": [_field_names(structure), children]}


def _field_names(structure: PyTreeDef) -> list[str]:
    names = [str(i) for i in range(len(structure.children()))]
    try:
        tree = structure.unflatten([0] * structure.num_leaves)
        paths = jax.tree.leaves_with_path(tree, is_leaf=lambda part: part is not tree)
    except Exception:  # The class checks its children.
        return names
    found = [jax.tree_util.keystr(path, simple=True) for path, _ in paths]
    return found if len(set(found)) == len(names) else names


def decode(row: Json) -> PyTreeDef:
    return jax.tree.structure(_example(row, 0))


def _example(row: Any, depth: int) -> object:
    if depth > MOST_DEPTH:
        raise too_large("A pytree", f"{MOST_DEPTH} levels of nesting")
    if row is None or row == "*":
        return row
    ((kind, data),) = row.items()
    if kind in ("tuple", "list"):
        items = [_example(child, depth + 1) for child in data]
        return items if kind == "list" else tuple(items)
    items = [_example(child, depth + 1) for child in data[-1]]
    if kind == "namedtuple":
        return _namedtuple(data[0], tuple(data[1]))(*items)
    return {"dict": dict, "object": collections.OrderedDict}[kind](zip(data[0], items, strict=True))


@functools.lru_cache(maxsize=1024)
def _namedtuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name if name.isidentifier() else "Tuple", fields, rename=True)
