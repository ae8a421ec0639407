"""`li`, `lo` and `path`: how nodes are joined."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._display import Document, Link, Row, Span, Table, Text, counted
from ...graph import IDENTITY, Graph, Node, Tensor, effect_order, flows, inputs_across, operands_of
from .._base import BaseDebugger
from .._links import exact, node_link, source_link
from ._parsing import Argument, Option, command, count

_TREE = (
    Argument("name", "A node, or a tensor such as x:1."),
    Option("-r", "--recursive", "Go on past the nearest ones."),
    Option("-d", "--depth", "How far -r goes.", "N", count, 20),
    Option("-c", "--control", "Add the edges that keep effects in order."),
    Option("-t", "--op_type", "Show each node's operation."),
)
_DEEPEST_INDENT = 40  # Each row states its depth, so the text need not grow with its square.


class Neighbour(NamedTuple):
    """One row of a tree.

    A `toolkit.name` node passes each input through to the output in the same slot, so from one of
    those the tree follows only `slots`.
    """

    part: Node | Tensor
    slots: tuple[int, ...] = ()
    control: bool = False

    @property
    def node(self) -> Node:
        return self.part.node if isinstance(self.part, Tensor) else self.part

    @property
    def target(self) -> str:
        """The name for its links, which keeps to the slot if only one of several leads on."""
        alone = len(self.slots) == 1 and len(self.node.outputs) > 1
        return exact(self.node.outputs[self.slots[0]] if alone else self.part)


@command("list_inputs", "li", *_TREE)
def list_inputs(debugger: BaseDebugger, name: str, control: bool, **options: Any) -> Document:
    """List the tensors that feed a node or, given a slot, that tensor alone, as a tree.

    Each node is expanded once. A body's parameter leads out to what it takes.
    """
    node, slot = debugger.graph.directory.find(name)
    before = {after: first for first, after in effect_order(debugger.graph)} if control else {}

    def inputs(edge: Neighbour) -> list[Neighbour]:
        tensors = [edge.node.inputs[slot] for slot in edge.slots] or inputs_across(edge.node)
        edges = list(map(_feeder, tensors))
        return edges + ([Neighbour(before[edge.node], control=True)] if edge.node in before else [])

    root = Neighbour(node) if slot is None else _feeder(node.outputs[slot])
    return _tree(f"Inputs to {root.part.name}", "li", root, inputs, **options)


def _feeder(tensor: Tensor) -> Neighbour:
    return Neighbour(tensor, (tensor.slot,) if tensor.node.op == IDENTITY else ())


@command("list_outputs", "lo", *_TREE)
def list_outputs(debugger: BaseDebugger, name: str, control: bool, **options: Any) -> Document:
    """List the nodes that read a node or, given a slot, that tensor alone, as a tree.

    Each node is expanded once. A body's result leads out to the loop or branch that has it.
    """
    graph = debugger.graph
    node, slot = graph.directory.find(name)
    after = dict(effect_order(graph)) if control else {}
    results = {t for n in (*graph.nodes, *node.enclosing()) for b in n.bodies for t in b.results}

    def outputs(edge: Neighbour) -> list[Neighbour]:
        source = edge.node
        tensors = [source.outputs[slot] for slot in edge.slots] or source.outputs
        readers = dict.fromkeys(reader for t in tensors for reader in graph.readers.get(t, ()))
        edges = [Neighbour(reader, _slots_fed(reader, tensors)) for reader in readers]
        if source.parent and not results.isdisjoint(tensors):
            edges.append(Neighbour(source.parent))
        return edges + ([Neighbour(after[source], control=True)] if source in after else [])

    root = Neighbour(node) if slot is None else Neighbour(node.outputs[slot], (slot,))
    return _tree(f"Recipients of {root.part.name}", "lo", root, outputs, **options)


def _slots_fed(reader: Node, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    inputs = reader.inputs if reader.op == IDENTITY else ()
    return tuple(slot for slot, tensor in enumerate(inputs) if tensor in tensors)


def _tree(
    title: str,
    word: str,
    root: Neighbour,
    children: Callable[[Neighbour], list[Neighbour]],
    recursive: bool,
    depth: int,
    op_type: bool,
) -> Document:
    limit = depth if recursive else 1
    nearest = _distances(root, children, limit)
    rows, data, expanded = [], [], {(root.node, root.slots)}
    stack = [(edge, 1) for edge in reversed(children(root))]
    if not stack or not limit:
        return Document(
            title, [Row(Text("... (cut at depth 0)" if stack else "[None]", "dim"))], []
        )
    while stack:
        edge, level = stack.pop()
        key = edge.node, edge.slots
        spans: list[Span] = [Text(f"({level}) ", "dim"), *["(Ctrl) "] * edge.control]
        spans += [*[f"[{edge.node.op}] "] * op_type, Link(edge.part.name, ("ni", edge.target))]
        if recursive and (key in expanded or level > nearest[key]):
            where = "above" if key in expanded else "below"
            spans += [Text(f"  (see {where})", "dim")] * (edge.node.inputs != () or word == "lo")
        elif recursive and (more := children(edge)):
            expanded.add(key)
            if level < limit:
                stack += [(child, level + 1) for child in reversed(more)]
            else:
                spans += ["  ", Link("...", (word, "-r", edge.target))]
        rows.append(Row(*spans, depth=min(level, _DEEPEST_INDENT)))
        data.append((level, edge.part.name))
    return Document(title + (f", to depth {limit}" if recursive else ""), rows, data)


def _distances(
    root: Neighbour, children: Callable[[Neighbour], list[Neighbour]], limit: int
) -> dict[tuple[Node, tuple[int, ...]], int]:
    """A node is expanded where it is nearest, so that the limit on depth hides nothing nearer."""
    found, layer = {(root.node, root.slots): 0}, [root]
    while layer and (level := found[layer[0].node, layer[0].slots] + 1) <= limit:
        edges = {(e.node, e.slots): e for parent in layer for e in children(parent)}
        layer = [edge for key, edge in edges.items() if key not in found]
        found.update({(edge.node, edge.slots): level for edge in layer})
    return found


@command(
    "path",
    Argument("start", "The node or tensor to start from."),
    Argument("end", "A node or tensor that is computed from it."),
)
def find_path(debugger: BaseDebugger, start: str, end: str) -> Document:
    """Show a shortest chain of tensors from one node to another, through loops and branches too."""
    graph = debugger.graph
    first, last = (graph.directory.find(name) for name in (start, end))
    sources, targets = (n.outputs if i is None else n.outputs[i : i + 1] for n, i in (first, last))
    sources_of = _edges(graph, [*first[0].enclosing(), *last[0].enclosing()])
    if not (chain := _shortest(sources_of, sources, targets or last[0].inputs)):
        rows = [Row(f"{end} is not computed from {start}.")]
        if _shortest(sources_of, targets, sources):
            rows.append(Row("There is one the other way: ", Link("path", ("path", end, start))))
        return Document(f"No path from {start} to {end}", rows, [])
    table = [[node_link(t), t.node.op, t.type, source_link(debugger, t.node.frame)] for t in chain]
    title = f"A path of {counted(len(chain) - 1, 'edge')} from {chain[0].name} to {chain[-1].name}"
    names = [tensor.name for tensor in chain]
    return Document(title, [Table(("Tensor", "Op", "Type", "Source"), table)], names)


def _edges(graph: Graph, opened: Sequence[Node]) -> Callable[[Tensor], Sequence[Tensor]]:
    across = collections.defaultdict[Tensor, list[Tensor]](list)
    for node in (*graph.nodes, *opened):
        if node.inner and (node in opened or not node.is_library_call):
            for source, target in flows(node):
                across[target].append(source)
    return lambda tensor: across.get(tensor) or operands_of(tensor)


def _shortest(
    sources_of: Callable[[Tensor], Sequence[Tensor]],
    starts: Sequence[Tensor],
    ends: Sequence[Tensor],
) -> list[Tensor]:
    onward: dict[Tensor, Tensor | None] = dict.fromkeys(ends)
    queue = collections.deque(onward)
    while queue:
        if (tensor := queue.popleft()) in starts:
            chain = [tensor]
            while following := onward[chain[-1]]:
                chain.append(following)
            return chain
        for source in sources_of(tensor):
            if source not in onward:
                onward[source] = tensor
                queue.append(source)
    return []
