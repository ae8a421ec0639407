"""Names for the leaves of pytrees, such as `params/dense/kernel`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

import jax

from .._compat import Function, PyTree

KeyPath = tuple[object, ...]  # Of JAX's `DictKey`, `SequenceKey` and the like.


def path_name(root: str, path: KeyPath) -> str:
    return "/".join(filter(None, (root, jax.tree_util.keystr(path, simple=True, separator="/"))))


def leaf_names(root: str, tree: PyTree) -> list[str]:
    """A name for each leaf of `tree`: `root`, and then the leaf's path."""
    parts = jax.tree.leaves_with_path(tree, is_leaf=is_flax_variable)
    return [path_name(root, path) for path, part in parts for _ in jax.tree.leaves(part)]


def is_flax_variable(part: object) -> bool:
    """Whether this is Flax's box around a parameter, which adds nothing to its path."""
    return any(kind.__module__ == "flax.nnx.variablelib" for kind in type(part).__mro__)


def argument_names(fn: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> list[str]:
    """A name for each leaf of `(args, kwargs)`, by parameter and tree path."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    roots = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    roots += [f"{rest}/{i}" for i in range(len(args) - len(roots))]
    named = [*zip(roots, args), *sorted(kwargs.items())]
    return [name for root, tree in named for name in leaf_names(root, tree)]
