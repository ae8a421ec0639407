"""Choosing the nodes round one node, or between two."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..errors import UsageError
from ..graph import Body, Graph, Node, ancestors, body_of, operands_of
from ._outline import Kept, is_literal

_MOST_NEIGHBOURS = 24


def neighbourhood(graph: Graph, centre: Node, radius: int = 2) -> Kept:
    """What `centre` reads and what reads it, up to `radius` steps away, the nearest first."""
    found, above, below = {centre}, [centre], [centre]
    for _ in range(radius):
        above = [t.node for node in above for t in node.inputs if not is_literal(t.node)]
        below = [r for node in below for t in node.outputs for r in graph.readers.get(t, ())]
        above, below = ([n for n in dict.fromkeys(ns) if n not in found] for ns in (above, below))
        if len(found) > 1 and len(found) + len(above) + len(below) > radius * _MOST_NEIGHBOURS / 2:
            break
        found.update(above, below)
    body = _body_of(graph, centre)
    return {**_around(graph, centre), body: [node for node in body.nodes if node in found]}


def between(graph: Graph, first: Node, second: Node) -> Kept:
    """The nodes on any path from one of these to the other."""
    if kept := _paths(graph, first, second) or _paths(graph, second, first):
        return kept
    raise UsageError(
        f"No path joins {first.name} and {second.name}: neither is computed from the other."
    )


def _paths(graph: Graph, source: Node, target: Node) -> Kept | None:
    ups, downs = [*source.enclosing(), source], [*target.enclosing(), target]
    shared = min(sum(a is b for a, b in zip(ups, downs)), len(ups) - 1, len(downs) - 1)
    start, end, body = ups[shared], downs[shared], _body_of(graph, ups[shared])
    nodes = _descendants(ancestors(body.nodes, end.outputs) or [end], [start])
    if not nodes:
        return None
    kept = {**_around(graph, start), body: nodes}
    for node in ups[shared + 1 :]:
        body = _body_of(graph, node)
        kept[body] = _descendants(body.nodes, [node])
    for node in downs[shared + 1 :]:
        body = _body_of(graph, node)
        kept[body] = ancestors(body.nodes, node.outputs) or [node]
    return kept


def _descendants(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    found = set(roots)
    reached = {tensor for node in found for tensor in node.outputs}
    for node in nodes:
        fed = [t for t in node.outputs if not reached.isdisjoint(operands_of(t))]
        if fed or not reached.isdisjoint(node.inputs):
            found.add(node)
            reached.update(fed)
    return [node for node in nodes if node in found]


def _body_of(graph: Graph, node: Node) -> Body:
    return body_of(node) or graph.body


def _around(graph: Graph, node: Node) -> dict[Body, list[Node]]:
    """Only the loops, branches and calls that hold `node`."""
    kept = dict[Body, list[Node]]()
    for outer in node.enclosing():
        kept[_body_of(graph, outer)] = [outer]
        kept.update({body: [] for body in outer.bodies})
    return kept
