"""Names for the leaves of pytrees, such as `params/dense/kernel`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

import jax

from .._compat import Function, PyTree
from ._bytecode import listing
from ._files import is_user_file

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
        wrapper = inspect.unwrap(fn, stop=_may_change_arguments)
        signature = inspect.signature(fn)
        if hasattr(wrapper, "__wrapped__"):
            signature = inspect.signature(wrapper, follow_wrapped=False)
        signature.bind(*args, **kwargs)
        parameters = list(signature.parameters.values())
    except (TypeError, ValueError):  # It has no signature, or shows that of what it wraps.
        parameters = []
    roots = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    roots += [f"{rest}/{i}" for i in range(len(args) - len(roots))]
    named = [*zip(roots, args), *sorted(kwargs.items())]
    return [name for root, tree in named for name in leaf_names(root, tree)]


def _may_change_arguments(wrapper: Function) -> bool:
    """Whether a decorator of the user's gives the function that it wraps other arguments."""
    code = getattr(wrapper, "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return False
    return code.co_argcount > inspect.ismethod(wrapper) or listing(code).adds_arguments()
