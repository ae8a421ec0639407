"""`name`: a name of the user's choice for a tensor."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import numpy as np

from .._compat import Value, jaxprs
from .._source import leaf_names
from ..errors import ArgumentTypeError, UsageError
from ._lookup import parse_name

T = TypeVar("T")


def name(value: T, name: str) -> T:
    """Return `value`, named. This costs nothing at run time, and works under any transformation.

    A tuple or list of arrays becomes `x:0`, `x:1` and so on. The leaves of any other tree are
    named by their paths, such as `x/dense/kernel`.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f"A name is a string, not {type(name).__name__}. Write `name(value, 'x')`."
        )
    if parse_name(name) != (name, None) or not all(name.split("/")):
        raise UsageError(
            f"{name!r} cannot be a name: `x:1` means a slot, `^x` a node, and no part between "
            "slashes may be empty. To fill slots, name a tuple: `name((a, b), 'x')`."
        )
    leaves, tree = jax.tree.flatten(value)
    children: list[Any] = jax.tree_util.treedef_children(tree)
    if isinstance(value, tuple | list) and all(child.num_nodes == 1 for child in children):
        labels = [f"{name}:{slot}" for slot, child in enumerate(children) if child.num_leaves]
    else:
        labels = leaf_names(name, value)
    return jax.tree.unflatten(tree, map(_labelled, leaves, labels))


def _labelled(leaf: Value, label: str) -> Value:
    numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSU"
    if numeric or isinstance(leaf, jax.Array | bool | int | float | complex):
        return jaxprs.label(leaf, label)
    return leaf
