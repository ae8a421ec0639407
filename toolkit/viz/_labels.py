"""The words on boxes, clusters, edges and stubs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from .._compat import Value
from .._display import amount, counted, shared_start
from ..graph import INPUT, PARAMETER, Loop, Node, Sources, Tensor
from ._outline import Group, is_literal
from ._paint import devices_of, phase_of
from ._view import Box, Cluster, Edge, Stub, View

TIMES = "\N{MULTIPLICATION SIGN}"
_WIDEST = 44
_MOST_LISTED = 2


def short(text: str, width: int = _WIDEST) -> str:
    """One printable line, with its middle left out if it is too long."""
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[-(width // 2 - 1) :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def title(box: Box) -> str:
    if box.node is None:
        assert isinstance(box.part, Group)
        return _group_title(box.part) or "graph"
    if box.ends_cluster:
        return short(box.node.name.rpartition("/")[2])
    return short(box.node.name.removeprefix(box.within.path + "/"))


def heading(cluster: Cluster) -> str:
    owner = cluster.group.owner
    words = _group_title(cluster.group)
    if owner is None:
        return words
    return _kind(owner) if words == owner.op else f"{words} · {_kind(owner)}"


def _group_title(group: Group) -> str:
    label = group.label
    if group.kind == "statement" and len(label) > _WIDEST:  # A line's start says the most.
        label = label[: _WIDEST - 1] + "…"
    return short(label) + (f"  {TIMES}{group.count:,}" if group.count > 1 else "")


def _kind(node: Node) -> str:
    if isinstance(node.inner, Loop) and node.inner.length is not None:
        return f"{node.op} {TIMES}{node.inner.length}"
    return short(node.op)


def detail(box: Box) -> str:
    """The second line: what a node does and gives, or how much a group holds."""
    node = box.node
    if node is None:
        assert isinstance(box.part, Group)
        if (scope := box.part.scope) and scope.module:
            return (
                "" if box.part.label.rstrip("_0123456789") == scope.module else short(scope.module)
            )
        return counted(len(box.members), "input" if phase_of(box) == "input" else "node")
    if box.ends_cluster:
        return "results"
    if node.op in (INPUT, PARAMETER):
        return ""
    named = re.sub(r".*/|_[0-9]+$", "", title(box)) != _kind(node)
    literals = filter(None, map(literal_text, [node, *(t.node for t in node.inputs)]))
    return short(" ".join([*[_kind(node)] * named, *list(literals)[:_MOST_LISTED]]))


def summary(box: Box, view: View) -> str:
    """What an overview says beside a name, as its edges have no words: kind, result and weights."""
    group = box.part if isinstance(box.part, Group) and not box.node else None
    given = _results(box, view)
    gives = short(given[0].type) if len(given) == 1 else ""
    is_plain = group and gives and not (group.scope and group.scope.module)
    sizes = [math.prod(tensor.shape) for tensor in view.weights.get(box, ())]
    is_layer = group and (group.scope or group.kind == "copies")
    has_weights = is_layer and sizes and all(isinstance(size, int) for size in sizes)
    weights = f"{amount(sum(sizes))} weights" if has_weights else ""
    return " · ".join(filter(None, ["" if is_plain else detail(box), gives, weights]))


def _results(box: Box, view: View) -> list[Tensor]:
    """What a box gives to other boxes and to the caller, without the residuals."""
    if box.node:
        return [tensor for tensor in box.node.outputs if tensor.phase == box.node.phase]
    if phase_of(box) != "forward":
        return []
    graph = box.within.group.outline.graph
    outputs = set(graph.outputs)

    def leaves(tensor: Tensor) -> bool:
        readers = graph.readers.get(tensor, ())
        return tensor in outputs or any(
            reader.phase == "forward" and view.box_of.get(reader) is not box for reader in readers
        )

    made = (tensor for node in box.members for tensor in node.outputs if tensor.phase == "forward")
    return list(itertools.islice(filter(leaves, made), 2))


def literal_text(node: Node) -> str:
    """The value of a scalar constant, and "" for any other node. It never waits for a device."""
    value: Value = node.stored[0] if node.stored and is_literal(node) else None
    if hasattr(value, "__float__") and getattr(value, "is_ready", lambda: True)():
        kind = getattr(node.outputs[0].dtype, "kind", "")
        if kind in ("b", "i", "u"):
            return str(bool(value) if kind == "b" else int(value))
        if kind in ("f", "V"):  # NumPy calls bfloat16 and float8 void.
            return f"{float(value):.4g}"
    return ""


def types(tensors: Sequence[Tensor]) -> str:
    """Shapes and dtypes, after their slots when a node has several."""
    if len(tensors) > _MOST_LISTED:
        return counted(len(tensors), "tensor")
    slots = [f":{t.slot} " if len(t.node.outputs) > 1 else "" for t in tensors]
    return ", ".join(slot + short(tensor.type) for slot, tensor in zip(slots, tensors))


def transfer(edge: Edge) -> str:
    """Such as `cpu:0 → cpu:1`, when an edge leaves a device."""
    here, there = devices_of([t.node for t in edge.tensors]), devices_of(edge.target.members)
    if here and there and set(here).isdisjoint(there):
        return short(f"{', '.join(here)} → {', '.join(there)}")
    return ""


def origins(stub: Stub) -> str:
    first, *rest = stub.tensors
    name = first.name if len(first.node.outputs) > 1 else first.node.name
    if rest and (scope := shared_start([t.name for t in stub.tensors]).rpartition("/")[0]):
        return f"{_tail(scope)} ({len(stub.tensors):,})"
    if len(rest) > _MOST_LISTED:
        return counted(len(stub.tensors), "earlier tensor")
    return _tail(name) + (f" +{len(rest)}" if rest else "")


def _tail(path: str) -> str:
    first, *middle, last = path.split("/") if "/" in path else ("", path)
    return short(path if len(path) <= 24 else "/".join([first, *["…"] * bool(middle), last]), 32)


def about(node: Node, sources: Sources) -> list[str]:
    """A node's name, what it does and gives, and its line."""
    lines = [node.name, f"{node.op} → {types(node.outputs) or 'nothing'}"]
    if frame := node.frame:
        text = sources.line(frame.file, frame.line).strip()
        lines.append(f"{sources.short_label(frame.file)}:{frame.line}  {text}")
    return [short(line, 300) for line in lines]


def tooltip(box: Box) -> list[str]:
    if (node := box.node) is None:
        assert isinstance(box.part, Group)
        lines = [box.part.path or box.part.label, detail(box)]
    else:
        lines = about(node, box.within.group.outline.sources)
    states = [phase_of(box), *devices_of(box.members), *["pending"] * is_pending(box)]
    return [short(line, 300) for line in (*lines, ", ".join(states))]


def is_pending(box: Box) -> bool:
    return any(node.pending for node in box.members)


def line(item: Box | Cluster) -> tuple[str, str]:
    """A row of the text tree: a name, and the rest."""
    if isinstance(item, Cluster):
        return heading(item), ""
    if (node := item.node) is None:
        return title(item), f"  ({detail(item)})"
    scope = item.within.path + "/"
    operands = [literal_text(t.node) or short(t.name.removeprefix(scope)) for t in node.inputs[:4]]
    call = f" = {_kind(node)}({', '.join(operands + ['…'] * (len(node.inputs) > 4))})"
    rest = f"{call * bool(operands)}  {types(node.outputs)}{'  pending' * node.pending}"
    return title(item), rest
