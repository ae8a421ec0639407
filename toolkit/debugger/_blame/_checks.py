"""Finding the flag behind a failed `checkify.check` or `equinox.error_if`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.experimental import checkify

from ... import _progress
from ...errors import UnavailableError
from ...graph import Branch, Node, Tensor, walk
from ...runtime import Recording
from .._locate import repeats
from ._trail import Scope

Flag = tuple[Scope, Tensor]


def failed_check(scope: Scope, recording: Recording) -> Flag | None:
    """The flag of the check that made the run raise, or that set an error among its results."""
    graph = recording.graph
    if recording.error is not None:
        try:
            return next(_raised(scope), None)
        except UnavailableError:
            return None
    flags = (graph.outputs[position] for position in _error_leaves(graph.out_tree))
    return next(((scope, flag) for flag in flags if _is_set(scope, flag)), None)


def _is_set(scope: Scope, tensor: Tensor) -> bool:
    return tensor.dtype == np.bool_ and bool(scope.array(tensor).any())


def _error_leaves(tree: Any, start: int = 0) -> Iterator[int]:
    if tree.node_data() and tree.node_data()[0] is checkify.Error:
        yield from range(start, start + tree.num_leaves)
        return
    for child in tree.children():
        yield from _error_leaves(child, start)
        start += child.num_leaves


def _can_raise(node: Node) -> bool:
    """Whether it is a check, or a callback that is not known to have returned."""
    return node.op in ("check", "pure_callback") and node.stored is None


def _raised(scope: Scope) -> Iterator[Flag]:
    for node in scope.replay.body.nodes:
        if node.op == "check":
            yield from ((scope, flag) for flag in node.inputs if _is_set(scope, flag))
        if node.stored or not any(_can_raise(n) for body in node.bodies for n in walk(body)):
            continue
        for trip in range(scope.replay.iterations(node) if repeats(node) else 1):
            _progress.report("Looking for the check that failed", trip)
            inside = scope.enter(node, trip)
            if isinstance(node.inner, Branch) and any(map(_can_raise, inside.replay.body.nodes)):
                flag = node.inputs[0]  # `error_if` raises from a callback in one branch.
                while flag.dtype != np.bool_ and len(flag.node.inputs) == 1:
                    flag = flag.node.inputs[0]
                yield scope, flag
            yield from _raised(inside)
