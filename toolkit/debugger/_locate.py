"""Finding the runs of a tensor that lies inside loops, branches and calls."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from .._compat import jaxprs
from ..errors import UnavailableError
from ..graph import Loop, Node, Tensor
from ._replay import Replay

Iteration = int | tuple[int, ...] | None


def enclosing(node: Node) -> list[Node]:
    """The calls, loops and branches around a node, outermost first."""
    found = []
    while node.parent:
        node = node.parent
        found.append(node)
    return found[::-1]


def loops_around(node: Node) -> list[Node]:
    return [outer for outer in enclosing(node) if isinstance(outer.inner, Loop)]


def renumber(node: Node, number: int) -> int:
    """The iteration for a loop's trip, and the trip for an iteration.

    Trips count in the order in which they ran, and iterations as in the forward loop.
    """
    loop, forward = node.inner, node.differentiates and node.differentiates.inner
    assert isinstance(loop, Loop)
    natural = forward.reverse if isinstance(forward, Loop) else False
    mirrored = node.phase == "backward" and loop.test is None and loop.reverse != natural
    return loop.length - 1 - number if mirrored else number


def value_at(replay: Replay, tensor: Tensor, iteration: Iteration) -> Any:
    numbers = (
        () if iteration is None else iteration if isinstance(iteration, tuple) else (iteration,)
    )
    return _descend(replay, enclosing(tensor.node), tensor, numbers)


def _descend(replay: Replay, path: list[Node], tensor: Tensor, numbers: tuple[int, ...]) -> Any:
    if not path:
        return replay.value(tensor)
    node, rest = path[0], path[1:]
    if not isinstance(node.inner, Loop):
        inner = replay.enter(node)
        if (rest[0] if rest else tensor.node) not in inner.body.nodes:
            raise UnavailableError(f"{tensor.name} is in a branch that was not taken.")
        return _descend(inner, rest, tensor, numbers)
    if numbers:
        return _descend(replay.enter(node, renumber(node, numbers[0])), rest, tensor, numbers[1:])
    with jaxprs.eagerly():
        return jnp.stack(
            [_descend(replay, path, tensor, (i,)) for i in range(replay.iterations(node))]
        )
