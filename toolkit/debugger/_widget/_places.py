"""Where in a tensor the value pane opens: where its neighbour was left, or at its first NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._values import NON_FINITE, count_bad, has_inf_or_nan, take
from ...analysis import Index, element_read
from ...graph import PARAMETER, Loop, Node, Tensor, counts_backwards, flows, operands_of
from ...replay import Replay, choose, loops_around, passing, renumber, repeats, runs, value_at

_MOST_STACKED = 1 << 24  # Elements over all iterations.


class Cursor(NamedTuple):
    """An element of a tensor, if one is marked. Numbers for loops that it is not in are ignored."""

    tensor: Tensor
    iteration: Sequence[int]
    shard: Sequence[int]
    element: Index | None


def followed(replay: Replay, start: Cursor, tensor: Tensor) -> Cursor | None:
    """The matching place in an operand, a reader or a gradient. None for any other tensor."""
    source = start.tensor
    same = start._replace(tensor=tensor, element=None)
    if tensor.shape == source.shape:
        same = same._replace(element=start.element)
    node = source.node.parent if source.node.op == PARAMETER else source.node
    if node and (tensor, source) in flows(node):
        return _across_loop(node, start, same, replay) if isinstance(node.inner, Loop) else same
    if tensor in operands_of(source):
        if start.element is None:
            return same
        choice = _choice(start)
        read = element_read(source, start.element, tensor, lambda t: value_at(replay, t, choice))
        return same if read is None else same._replace(element=read)
    is_partner = tensor is source.cotangent or source is tensor.cotangent
    return same if is_partner or source in operands_of(tensor) else None


def _choice(place: Cursor) -> dict[Node, int]:
    loops = len(loops_around(place.tensor.node))
    maps = sum(map(repeats, place.tensor.node.enclosing())) - loops
    return dict(choose(place.tensor, [*place.iteration[:loops]], [*place.shard[:maps]]))


def _across_loop(node: Node, start: Cursor, same: Cursor, replay: Replay) -> Cursor:
    """From a loop's parameter or output, to what it got its value from."""
    depth, source, tensor = len(loops_around(node)), start.tensor, same.tensor
    outer, rank = list(start.iteration[:depth]), len(source.shape) - len(tensor.shape)

    def row(number: int) -> int:  # It also gives the iteration of a row.
        rows = max(source.shape, tensor.shape, key=len)[0]
        return rows - 1 - number if counts_backwards(node) else number

    if source.node is node:
        if rank == 1 and start.element:  # A row of what the loop stacked.
            at = [*outer, row(start.element[0])]
            return same._replace(iteration=at, element=start.element[1:])
        if rank == 0 and tensor.node.parent is node:
            _, around = next(runs(replay, source, _choice(start)))
            return same._replace(iteration=[*outer, renumber(node, around.iterations(node) - 1)])
        return same
    number = start.iteration[depth]
    if rank == -1 and start.element is not None:
        return same._replace(element=(row(number), *start.element))
    if tensor.node.parent is node and (ran := renumber(node, number)):  # The carry.
        return same._replace(iteration=[*outer, renumber(node, ran - 1)])
    return same


def stacks_cheaply(tensor: Tensor) -> bool:
    """Whether a tensor's values in all iterations can be had at once."""
    loops = [node.inner for node in tensor.node.enclosing() if isinstance(node.inner, Loop)]
    count = math.prod(_MOST_STACKED >> 12 if x.length is None else x.length for x in loops)
    return not loops or (len(loops) == 1 and count * math.prod(tensor.shape) <= _MOST_STACKED)


def first_bad_run(replay: Replay, tensor: Tensor) -> tuple[str, dict[Node, int]] | None:
    """The word "NaN" or else "inf", and the iterations and shards where a tensor first held it."""
    if tensor not in passing(replay, [tensor], has_inf_or_nan).passed:
        return None
    around = list(filter(repeats, tensor.node.enclosing()))
    backward = [node for node in around if renumber(node, 0)]
    if around == [tensor.node.parent] and stacks_cheaply(tensor):
        stacked = take(value_at(replay, tensor, {}))
        bad = np.flatnonzero(NON_FINITE.worst_elements(stacked).reshape(len(stacked), -1).any(1))
        word = "NaN" if count_bad(stacked).nan else "inf"
        return (word, {around[0]: int(bad[-1 if backward else 0])}) if bad.size else None
    found = []
    for choice, run in runs(replay, tensor, {}):
        if count := count_bad(run.value(tensor)):
            found.append(("NaN" if count.nan else "inf", dict(choice)))
            if count.nan and not backward:
                break
    order = lambda x: (x[0] != "NaN", [renumber(node, x[1][node]) for node in around])  # noqa: E731
    return min(found, key=order, default=None)
