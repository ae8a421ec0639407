"""An outline with some groups open, as boxes, clusters and edges."""

from __future__ import annotations

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._source import is_user_file
from ..graph import CONSTANT, PARAMETER, Branch, Loop, Node, Tensor, is_float
from ._outline import Group, Outline, Part, is_literal, node_of, nodes_of

MAX_BOXES = 50
_MAIN, _LAYERS, _DETAIL = range(3)  # Kinds of group, in the order in which they are opened.
_LONGEST_EDGE = 10  # In rows of the drawing. Long edges are what makes layout slow.
_SMALL = 40  # Up to this many single nodes keep all their edges.
_ROWS_PER_BOX = 0.38  # Of `max_boxes`. For 50, that is the 19 rows which a laptop's window holds.
_LARGEST_BATCH = 3  # A tree with more arrays than this is taken for weights.
_MOST_EDGES = 3  # Out of one box, apart from those to the next row. A tree of inputs gets one.


@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    """A node, or a closed group."""

    id: str
    part: Part
    within: Cluster
    members: Sequence[Node]  # All that it stands for, without descending into their bodies.

    @property
    def node(self) -> Node | None:
        return node_of(self.part)

    @property
    def ends_cluster(self) -> bool:
        """Whether it stands only for the results of an open loop, branch or call."""
        return self.part is self.within.group.owner


@dataclasses.dataclass(frozen=True, eq=False)
class Cluster:
    """An open group."""

    id: str
    group: Group
    path: str  # Of the nearest scope, which the names inside need not repeat.
    items: list[Box | Cluster]


@dataclasses.dataclass(frozen=True, eq=False)
class Edge:
    source: Box
    target: Box
    tensors: Sequence[Tensor]
    carried: bool = False  # It feeds the next iteration of a loop.


@dataclasses.dataclass(frozen=True, eq=False)
class Stub:
    """What a box reads from far away, or from outside the focus, in place of long edges."""

    id: str
    target: Box
    tensors: Sequence[Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    root: Cluster
    clusters: Sequence[Cluster]
    boxes: Sequence[Box]
    edges: Sequence[Edge]
    stubs: Sequence[Stub]
    box_of: Mapping[Node, Box]
    weights: Mapping[Box, Sequence[Tensor]]  # In an overview, these are counted and not drawn.
    is_overview: bool

    def showing(self, node: Node | None) -> Box | None:
        """The box that is `node`, or that has it inside."""
        outward = [node, *reversed(node.enclosing())] if node else []
        return next(filter(None, map(self.box_of.get, outward)), None)


class Fit(NamedTuple):
    opened: set[Group]
    is_overview: bool


def fit(outline: Outline, max_boxes: int, opened: Collection[Group] = ()) -> Fit:
    """The groups to open, `opened` among them: all if `max_boxes` allows, or else an overview.

    A model is an overview even then, unless all its operations would fit in the window.
    """
    found, is_whole = _fill(outline, max_boxes, math.inf, opened)
    rows = _ROWS_PER_BOX * max_boxes
    is_model = any(map(_is_layer, found))
    if is_whole and (opened or not is_model or 2 * sum(map(_height, found)) <= rows):
        return Fit(found, False)
    return Fit(_fill(outline, max_boxes, rows, opened)[0], True)


def _fill(
    outline: Outline, most: int, rows: float, opened: Collection[Group]
) -> tuple[set[Group], bool]:
    """Open the model's layers while there are `rows` for them, and details in half of those."""
    found, whole, boxes, height, order = set[Group](), True, 1, 0.0, itertools.count()
    large = rows < math.inf or len(outline.root.nodes) > most  # Then trees of inputs stay closed.
    queue = [((_MAIN, 0), next(order), outline.root)]
    has_layers = False
    while queue:
        (kind, depth), _, group = heapq.heappop(queue)
        if group not in opened:
            is_given = group.path and outline.levels.is_given(group.nodes[-1])
            if group.starts_closed or (large and is_given):
                continue
            room = {_MAIN: math.inf, _LAYERS: rows, _DETAIL: rows / 2}[kind]
            is_spare = kind == _DETAIL and has_layers and rows <= _ROWS_PER_BOX * MAX_BOXES
            if is_spare or boxes + len(group.parts) - 1 > most or height + _height(group) > room:
                whole = False
                continue
        found.add(group)
        boxes, height = boxes + len(group.parts) - 1, height + _height(group)
        for part in group.parts:
            if isinstance(part, Group):
                has_layers |= _is_layer(part)
                rank = (
                    (_MAIN, -1)
                    if part in opened
                    else (_kind(part, group, kind == _MAIN), max(depth, 0) + 1)
                )
                heapq.heappush(queue, (rank, next(order), part))
    return found, whole


def _is_layer(group: Group) -> bool:
    return group.kind == "repeat" or bool(group.scope and group.scope.module is not None)


def _height(group: Group) -> float:
    """How many rows opening a group adds. Its frame takes nearly the row of its box."""
    is_given, row_of = group.outline.levels.is_given, dict[Node, int]()
    for part in group.parts:
        if not is_given((nodes := nodes_of(part))[-1]):
            above = (row_of.get(tensor.node, 0) for node in nodes for tensor in node.inputs)
            row_of.update(dict.fromkeys(nodes, 1 + max(above, default=0)))
    return max(row_of.values(), default=0) + bool(group.owner) - 0.25


def _kind(group: Group, outer: Group, is_main: bool) -> int:
    """Whether it is most of the model, or holds layers, or only operations and derivative code."""
    if group.nodes[-1].phase != "forward" or group.kind in ("statement", "range"):
        return _DETAIL
    if group.kind != "scope":
        is_librarys = group.kind in ("loop", "branch") and not _is_users(group.nodes[0])
        return _DETAIL if is_librarys and not _has_modules(group) else _LAYERS
    levels = group.outline.levels
    scopes = collections.Counter(levels.of(node)[group.depth :] for node in group.nodes)
    has_layers = any(size > 1 for scope, size in scopes.items() if scope)
    has_loops = any(isinstance(n.inner, Loop) and _is_users(n) for n in group.nodes)
    others = (p for p in outer.parts if isinstance(p, Group) and p.scope and p is not group)
    is_most = 2 * len(group.nodes) > len(group.outline.root.nodes)
    if is_main and has_layers and not any(others):
        return _MAIN
    if _is_one_line(group):  # It is a library's layer, or as simple as one.
        if has_layers and any(isinstance(p, Group) and p.kind == "statement" for p in group.parts):
            return _LAYERS if is_most else _DETAIL
    elif outer.kind == "repeat":
        return _LAYERS
    return _LAYERS if has_layers or has_loops or is_most or _has_modules(group) else _DETAIL


def _is_one_line(group: Group) -> bool:
    """Whether the user's innermost line is the same for all of a group."""
    stacks = {node.stack for node in group.nodes if node.op != CONSTANT}
    return len({next((f for f in s[::-1] if is_user_file(f.file)), None) for s in stacks}) == 1


def _has_modules(group: Group) -> bool:
    inside = (group.path + "/") if group.path else None
    scopes = group.outline.graph.scopes.items()
    return any(inside and s.module is not None and path.startswith(inside) for path, s in scopes)


def _is_users(node: Node) -> bool:
    return not node.stack or is_user_file(node.stack[-1].file)


def lay_open(outline: Outline, opened: Collection[Group], is_overview: bool) -> View:
    """The view in which `opened` are clusters, and all other groups are boxes."""
    root = Cluster("c0", outline.root, "", [])
    clusters, boxes = [root], list[Box]()
    for cluster in clusters:  # It grows as groups are found open.
        for part in cluster.group.parts if outline.root in opened else [outline.root]:
            if isinstance(part, Group) and part in opened:
                clusters.append(Cluster(f"c{len(clusters)}", part, part.path or cluster.path, []))
                cluster.items.append(clusters[-1])
            else:
                nodes = nodes_of(part)
                literals = [x for node in nodes for x in outline.literals.get(node, ())]
                boxes.append(Box(f"n{len(boxes)}", part, cluster, [*literals, *nodes]))
                cluster.items.append(boxes[-1])
    box_of = {node: box for box in boxes for node in box.members}
    owners = {cluster.group.owner for cluster in clusters}
    flows = collections.defaultdict[tuple[Box | None, Box, bool], dict[Tensor, None]](dict)
    for node, box in box_of.items():
        if node in owners:
            for tensor, reader, carried in _through(node):
                source = box_of.get(tensor.node)
                if reader in box_of and (source or tensor.node.parent is not node):
                    flows[source, box_of[reader], carried][tensor] = None
        else:
            for tensor in node.inputs:
                if (source := box_of.get(tensor.node)) is not box:
                    flows[source, box, False][tensor] = None
    edges, far = list[Edge](), collections.defaultdict[Box, list[Tensor]](list)
    weights = collections.defaultdict[Box, list[Tensor]](list)
    for (source, target, carried), found in flows.items():
        if source is not target and (tensors := [t for t in found if not is_literal(t.node)]):
            if is_overview and source and _gives_weights(source, target, tensors):
                weights[target] += filter(is_float, tensors)
            elif source is None:
                far[target] += tensors
            else:
                edges.append(Edge(source, target, tensors, carried))
    long = _long(boxes, edges)
    for edge in (edge for edge in edges if edge in long):
        far[edge.target] += edge.tensors
    stubs = [Stub(f"s{i}", box, tensors) for i, (box, tensors) in enumerate(far.items())]
    edges = [edge for edge in edges if edge not in long]
    return View(root, clusters[1:], boxes, edges, stubs, box_of, dict(weights), is_overview)


def _gives_weights(source: Box, target: Box, tensors: Sequence[Tensor]) -> bool:
    """Whether an edge goes from a closed tree of inputs, which is no batch, to a closed group."""
    if source.node or target.node or not isinstance(tree := source.part, Group):
        return False
    is_tree = tree.outline.levels.is_given(tree.nodes[-1]) and len(tree.nodes) > len(tensors)
    return is_tree and len(tree.nodes) > _LARGEST_BATCH and any(map(is_float, tensors))


def _through(node: Node) -> Iterator[tuple[Tensor, Node, bool]]:
    """How values enter and leave an open node: each tensor, its reader, and if it is carried."""
    inner = node.inner
    if isinstance(inner, Branch):
        yield node.inputs[0], node, False
    elif isinstance(inner, Loop):
        carries = inner.body.parameters[inner.consts :][: inner.carries]
        for tensor, parameter in zip(inner.body.results, carries):
            yield tensor, parameter, True
    for body in node.bodies:
        yield from (
            (tensor, p, False) for tensor, p in zip(node.operands_for(body), body.parameters)
        )
        yield from ((tensor, node, False) for tensor in body.results)


def _long(boxes: Sequence[Box], edges: Sequence[Edge]) -> set[Edge]:
    """The edges to cut: those that skip many rows, or that skip any into the backward pass."""
    if len(boxes) <= _SMALL and all(box.node for box in boxes):
        return set()
    edges = [edge for edge in edges if not edge.carried]
    row = _rows(boxes, edges)
    long, drawn = set(), collections.Counter[Box]()
    for edge in sorted(edges, key=lambda edge: abs(row[edge.target] - row[edge.source])):
        span = row[edge.target] - row[edge.source]
        phases = edge.source.members[-1].phase, edge.target.members[-1].phase
        crossing = phases[0] != phases[1] == "backward"
        drawn[edge.source] += 1
        spare = drawn[edge.source] > 1  # The source keeps a shorter edge.
        most = 1 if phases[0] == "input" and not edge.source.node else _MOST_EDGES
        far = abs(span) > _LONGEST_EDGE and (spare or crossing)
        if far or (abs(span) > 1 and spare and (crossing or drawn[edge.source] > most)):
            long.add(edge)
    return long


def _rows(boxes: Sequence[Box], edges: Sequence[Edge]) -> dict[Box, int]:
    """About where `dot` will put each box. Closed groups can form cycles, which are broken."""
    targets = collections.defaultdict(list)
    for edge in edges:
        targets[edge.source].append(edge.target)
    waiting = collections.Counter(edge.target for edge in edges)
    sources = [box for box in boxes if not waiting[box]]
    row, done = dict.fromkeys(boxes, 0), set[Box]()
    ready = [*reversed(boxes), *sources]  # The sources are taken first.
    while ready:
        if (box := ready.pop()) not in done:
            done.add(box)
            for target in targets[box]:
                waiting[target] -= 1
                if target not in done:
                    row[target] = max(row[target], row[box] + 1)
                    ready += [target] * (not waiting[target])
    for box in sorted(boxes, key=row.__getitem__, reverse=True):
        # Inputs, what prepares them and body parameters all sink to their readers.
        if targets[box] and (row[box] <= 1 or box.members[-1].op == PARAMETER):
            row[box] = min(row[target] for target in targets[box]) - 1
    return row
