"""A run as if its short `scan`s were unrolled, so that each layer has tensors of its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from ..._compat import Value
from ...graph import CONSTANT, PARAMETER, Body, Loop, Node, Shards, Tensor, body_of, operands_of
from ...replay import Replay, loops_around, value_at

_MOST_ITERATIONS = 256  # A longer loop runs over time, and not over layers.


class Site(NamedTuple):
    """A tensor, in one iteration of each loop around it."""

    tensor: Tensor
    iterations: tuple[int, ...] = ()

    def value(self, replay: Replay) -> Value:
        """What the run really gave, where that is known: compiling can change a result."""
        if (recorded := replay.as_recorded(self.tensor)) is not None:
            return recorded
        choice = dict(zip(loops_around(self.tensor.node), self.iterations))
        return value_at(replay, self.tensor, choice)

    def order(self, positions: dict[Node, int]) -> list[int]:
        """A key that sorts sites as they ran. `positions` numbers the nodes in `walk` order."""
        numbers, key = iter(self.iterations), []
        for node in self.tensor.node.enclosing():
            key += [positions[node], next(numbers, 0) if isinstance(node.inner, Loop) else 0]
        return [*key, positions[self.tensor.node], 1 << 62]


def length_if_unrolled(node: Node) -> int | None:
    """How many iterations a forward `scan` has, unless with those around it they are too many."""
    loops = [outer.inner for outer in (*loops_around(node), node)]
    lengths = [loop.length if isinstance(loop, Loop) else None for loop in loops]
    known = [n for n in lengths if n and not jax.export.is_symbolic_dim(n)]
    is_short = len(known) == len(lengths) and math.prod(known) <= _MOST_ITERATIONS
    return known[-1] if is_short and node.phase == "forward" else None


def _opened(node: Node) -> Sequence[tuple[int, ...]]:
    """What each run of a node's bodies adds to a site's iterations, if the node is opened."""
    if isinstance(node.inner, Loop):
        return [(i,) for i in range(length_if_unrolled(node) or 0)]
    return [] if not node.inner or node.is_library_call or isinstance(node.inner, Shards) else [()]


def sites(body: Body, iterations: tuple[int, ...] = ()) -> Iterator[Site]:
    """Each that the run computed or was given, in order, and those of branches not taken."""
    for node in body.nodes:
        for more in _opened(node):
            for inner in node.bodies:
                yield from sites(inner, iterations + more)
        if (
            node.op != PARAMETER
            and not node.repeats
            and (node.op != CONSTANT or node.outputs[0].shape)
        ):
            yield from (
                Site(t, iterations) for t in node.outputs if t.phase in (node.phase, "input")
            )


def behind(ends: Iterable[Site]) -> set[Site]:
    """Some sites, and all that they were computed from."""
    found = set(pending := list(ends))
    while pending:
        pending += (fresh := set(_sources(*pending.pop())) - found)
        found |= fresh
    return found


def _sources(tensor: Tensor, iterations: tuple[int, ...]) -> list[Site]:
    node, holder = tensor.node, tensor.node.parent
    if holder and node.op == PARAMETER and (body := body_of(node)):
        position, loop = body.parameters.index(node), holder.inner
        if not isinstance(loop, Loop):
            return [Site(holder.operands_for(body)[position], iterations)]
        *outer, number = iterations or (0,)
        if number and 0 <= position - loop.consts < loop.carries:
            return [Site(loop.body.results[position - loop.consts], (*outer, number - 1))]
        return [Site(holder.operands_for(body)[position], tuple(outer))]
    if not (runs := _opened(node)):
        return [Site(operand, iterations) for operand in operands_of(tensor)]
    if isinstance(node.inner, Loop) and tensor.slot < node.inner.carries:
        runs = runs[-1:]
    return [Site(b.results[tensor.slot], iterations + more) for b in node.bodies for more in runs]
