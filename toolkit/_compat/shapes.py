"""Symbolic sizes, which `jax.export` can make but has no public way to evaluate."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jax.export  # In jax 0.7, `import jax` leaves it out.


def symbols(size: Any) -> set[str]:
    return size._get_vars() if jax.export.is_symbolic_dim(size) else set()


def evaluate(size: Any, sizes: Mapping[str, Any]) -> Any:
    """A size, given the values of its symbols, which may be symbolic themselves."""
    value = size._evaluate(dict(sizes)) if jax.export.is_symbolic_dim(size) else size
    return value if jax.export.is_symbolic_dim(value) else operator.index(value)


def constraints(size: Any) -> list[str]:
    """The text of the constraints that were declared with a symbolic size."""
    return [constraint.debug_str for constraint in size.scope._explicit_constraints]


def broken_constraints(size: Any, sizes: Mapping[str, Any]) -> Iterator[str]:
    """Those of the constraints that were declared with a size that these values break."""
    for constraint in size.scope._explicit_constraints:
        if symbols(constraint.diff) <= sizes.keys():
            slack = evaluate(constraint.diff, sizes)
            if isinstance(slack, int) and (slack < 0 or (slack and constraint.cmp.name == "EQ")):
                yield constraint.debug_str
