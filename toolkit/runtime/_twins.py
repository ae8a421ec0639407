"""Arguments that recording could not tell apart, as in `loss(params, x, x)`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..graph import is_inexact
from ._array import force


def told_apart(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments, with a new array for each that is the twin of an earlier one.

    An argument is rebuilt only if it holds a twin, and a mutable object never is.
    """
    seen: set[Hashable] = set()

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray) or not is_inexact(leaf.dtype):
            return leaf
        if isinstance(leaf, jax.Array):
            key: Hashable = id(force(leaf))
        else:  # JAX converts NumPy's arrays before lazy mode sees them, so only their data counts.
            key = leaf.shape, hash(leaf.tobytes())
        if key in seen:
            return jnp.array(leaf)
        seen.add(key)
        return leaf

    def rebuilt(argument: Any) -> Any:
        leaves, tree = jax.tree.flatten(argument, is_leaf=_is_opaque)
        fresh = list(map(own, leaves))
        same = all(a is b for a, b in zip(leaves, fresh))
        return argument if same else jax.tree.unflatten(tree, fresh)

    return tuple(map(rebuilt, args)), {name: rebuilt(x) for name, x in kwargs.items()}


def _is_opaque(node: Any) -> bool:
    frozen = getattr(getattr(type(node), "__dataclass_params__", None), "frozen", False)
    return not (frozen or isinstance(node, tuple | list | Mapping))
