"""The edges that cross into and out of bodies, and those that order effects."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ._graph import Graph
from ._ir import PARAMETER, Body, Branch, Loop, Node, Tensor


def body_of(node: Node) -> Body | None:
    """The body that holds a node, unless that is the graph's own."""
    bodies = node.parent.bodies if node.parent else ()
    return next((body for body in bodies if len(bodies) == 1 or node in body.nodes), None)


def inputs_across(node: Node) -> list[Tensor]:
    """A node's inputs. For a body's parameter, its operand and any result that is carried to it."""
    if node.op != PARAMETER or not node.parent or not (body := body_of(node)):
        return list(node.inputs)
    position, loop = body.parameters.index(node), node.parent.inner
    found = [node.parent.operands_for(body)[position]]
    if isinstance(loop, Loop):
        carry = position - (loop.test_consts if body is loop.test else loop.consts)
        found += loop.body.results[carry : carry + 1] if 0 <= carry < loop.carries else ()
    return found


def flows(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Each (from, to) by which a value enters a node's bodies, is carried, or leaves them."""
    loop = node.inner if isinstance(node.inner, Loop) else None
    for body in node.bodies:
        for parameter in body.parameters:
            yield from ((source, parameter.outputs[0]) for source in inputs_across(parameter))
        tests = loop is not None and body is loop.test
        yield from zip(body.results * (len(node.outputs) if tests else 1), node.outputs)
    if isinstance(node.inner, Branch):
        yield from ((node.inputs[0], tensor) for tensor in node.outputs)
    if loop and not loop.length:  # Its body may never run.
        yield from zip(loop.split(node.inputs)[2], node.outputs)


def counts_backwards(node: Node) -> bool:
    """Whether a `scan`'s iteration 0 has the last row. A transpose counts as its forward loop."""
    loop = (
        node.differentiates and node.differentiates.inner
        if node.phase == "backward"
        else node.inner
    )
    return isinstance(node.inner, Loop) and isinstance(loop, Loop) and loop.reverse


def effect_order(graph: Graph) -> list[tuple[Node, Node]]:
    """Each effect with the one that follows it in the same body."""
    bodies = [graph.body, *(body for node in graph.nodes for body in node.bodies)]
    effects = ([node for node in body.nodes if node.effectful] for body in bodies)
    return [pair for nodes in effects for pair in itertools.pairwise(nodes)]
