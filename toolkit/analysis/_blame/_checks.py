"""Finding the flag behind a failed `checkify.check` or `equinox.error_if`."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import checkify

from ... import _progress
from ...errors import UnavailableError
from ...graph import Node, Tensor, is_error_if, walk
from ...replay import Recording, repeats
from ._trail import Position

Flag = tuple[Position, Tensor]


def failed_check(position: Position, recording: Recording) -> Flag | None:
    """The flag of the check that made the run raise, or that set an error among its results."""
    graph = recording.graph
    if recording.error is not None:
        try:
            return next(_raised(position), None)
        except UnavailableError:
            return None
    flags = (graph.outputs[slot] for slot in _error_leaves(graph.out_tree))
    return next(((position, flag) for flag in flags if _is_set(position, flag)), None)


def _is_set(position: Position, tensor: Tensor) -> bool:
    return tensor.dtype == np.bool_ and bool(position.array(tensor).any())


def _error_leaves(tree: jax.tree_util.PyTreeDef, start: int = 0) -> Iterator[int]:
    """The numbers of the leaves that belong to a `checkify.Error`."""
    if (data := tree.node_data()) and data[0] is checkify.Error:
        yield from range(start, start + tree.num_leaves)
        return
    for child in tree.children():
        yield from _error_leaves(child, start)
        start += child.num_leaves


def _is_check(node: Node) -> bool:
    return node.op == "check" or is_error_if(node)


def _raised(position: Position) -> Iterator[Flag]:
    """The flags that are set, of the checks at any depth, in the order in which they ran."""
    for node in position.replay.body.nodes:
        if _is_check(node):
            flags = node.inputs
            if node.inner:  # `error_if` branches on its flag, as a number.
                flags = flags[:1]
                while flags[0].dtype != np.bool_ and len(flags[0].node.inputs) == 1:
                    flags = flags[0].node.inputs
            yield from ((position, flag) for flag in flags if _is_set(position, flag))
        elif any(_is_check(child) for body in node.bodies for child in walk(body)):
            for number in range(position.replay.iterations(node) if repeats(node) else 1):
                _progress.report("Looking for the check that failed", number)
                yield from _raised(position.enter(node, number))
