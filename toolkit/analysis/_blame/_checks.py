"""Finding the flag behind a failed `checkify.check` or `equinox.error_if`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
from jax.experimental import checkify
from jax.tree_util import PyTreeDef

from ... import _progress
from ..._compat import libraries
from ...errors import UnavailableError
from ...graph import Node, Tensor, is_error_if, walk
from ...replay import Recording, repeats
from ._trail import Position

Flag = tuple[Position, Tensor]


def failed_check(
    position: Position, recording: Recording
) -> tuple[Position, Tensor, str | None] | None:
    """The flag and the message of the check that raised, or that set an error among the results."""
    graph = recording.graph
    if recording.error is not None:
        with contextlib.suppress(UnavailableError):
            if (message := libraries.check_message(recording.error)) and (
                flag := next(_raised(position), None)
            ):
                return *flag, message
        return None
    for start, tree in _errors(graph.out_tree):
        slots = slice(start, start + tree.num_leaves)
        if tensor := next((t for t in graph.outputs[slots] if _is_set(position, t)), None):
            error = tree.unflatten(map(position.replay.value, graph.outputs[slots]))
            return position, tensor, error.get().removesuffix(" (`check` failed)")
    return None


def _is_set(position: Position, tensor: Tensor) -> bool:
    return tensor.dtype == np.bool_ and bool(position.array(tensor).any())


def _errors(tree: PyTreeDef, start: int = 0) -> Iterator[tuple[int, PyTreeDef]]:
    """Each `checkify.Error` in a tree, with the number of its first leaf."""
    if (data := tree.node_data()) and data[0] is checkify.Error:
        yield start, tree
        return
    for child in tree.children():
        yield from _errors(child, start)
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
