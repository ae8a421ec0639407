"""Finding the flag behind a failed `checkify.check` or `equinox.error_if`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.experimental import checkify

from ... import _progress
from ...errors import UnavailableError
from ...graph import Node, Tensor, is_error_if, walk
from ...replay import Recording, repeats
from ._trail import Position

Flag = tuple[Position, Tensor]


def failed_check(scope: Position, recording: Recording) -> Flag | None:
    """The flag of the check that made the run raise, or that set an error among its results."""
    graph = recording.graph
    if recording.error is not None:
        try:
            return next(_raised(scope), None)
        except UnavailableError:
            return None
    flags = (graph.outputs[position] for position in _error_leaves(graph.out_tree))
    return next(((scope, flag) for flag in flags if _is_set(scope, flag)), None)


def _is_set(scope: Position, tensor: Tensor) -> bool:
    return tensor.dtype == np.bool_ and bool(scope.array(tensor).any())


def _error_leaves(tree: Any, start: int = 0) -> Iterator[int]:
    if tree.node_data() and tree.node_data()[0] is checkify.Error:
        yield from range(start, start + tree.num_leaves)
        return
    for child in tree.children():
        yield from _error_leaves(child, start)
        start += child.num_leaves


def _is_check(node: Node) -> bool:
    return node.op == "check" or is_error_if(node)


def _raised(scope: Position) -> Iterator[Flag]:
    for node in scope.replay.body.nodes:
        if _is_check(node):
            flags = node.inputs
            if node.inner:  # `error_if` branches on its flag, as a number.
                flags = flags[:1]
                while flags[0].dtype != np.bool_ and len(flags[0].node.inputs) == 1:
                    flags = flags[0].node.inputs
            yield from ((scope, flag) for flag in flags if _is_set(scope, flag))
        elif any(_is_check(child) for body in node.bodies for child in walk(body)):
            for trip in range(scope.replay.iterations(node) if repeats(node) else 1):
                _progress.report("Looking for the check that failed", trip)
                yield from _raised(scope.enter(node, trip))
