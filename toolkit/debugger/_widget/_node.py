"""The panes that say what a node reads, what reads it, and where it was written."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._display import Document, Link, Table, Text
from ...graph import Node, Tensor
from ...viz import literal_text
from .._commands import exact, node_link

if TYPE_CHECKING:
    from .._debugger import Debugger

_MOST_LISTED = 40
_CONTEXT = 40  # Lines of source on each side.
_WIDEST_LINE = 300


def connections(debugger: Debugger, node: Node) -> Document:
    """A node's inputs, outputs and readers, and its partners across the backward pass."""
    readers = [r for tensor in node.outputs for r in debugger.graph.readers.get(tensor, ())]
    groups: dict[str, list[Any]] = {
        "inputs": [*node.inputs],
        "outputs": [*node.outputs],
        "read by": [*dict.fromkeys(readers)],
        "gradient": [t.cotangent for t in node.outputs if t.cotangent],
        "derivative of": [node.differentiates] if node.differentiates else [],
        "inside": [node.parent] if node.parent else [],
        "body gives": [t for body in node.bodies for t in body.results],
    }
    rows: list[list[Any]] = []
    for word, parts in groups.items():
        for i, part in enumerate(parts[:_MOST_LISTED]):
            rows.append(
                [Text("" if i else word, "dim"), node_link(part), Text(_brief(part), "dim")]
            )
        if (more := len(parts) - _MOST_LISTED) > 0:
            rows.append(["", Link(f"{more:,} more", ("ni", "-a", exact(node))), ""])
    return Document("", [Table((), rows)])


def _brief(part: Node | Tensor) -> str:
    if isinstance(part, Node):
        return part.op
    return " = ".join(filter(None, [part.type, literal_text(part.node)]))


def source(debugger: Debugger, node: Node) -> dict[str, Any] | None:
    """The lines round a node's own. Each names the last node made there, in the node's phase."""
    if (frame := node.frame) is None:
        return None
    first = max(frame.line - _CONTEXT, 1)
    lines = debugger.sources.lines(frame.file)[first - 1 : frame.line + _CONTEXT]
    made = dict[int, Node]()
    for other in debugger.graph.nodes:
        for file, line, _ in other.stack:
            if file == frame.file and (line not in made or other.phase == node.phase):
                made[line] = other
    return {
        "label": f"{debugger.sources.short_label(frame.file)}:{frame.line}",
        "line": frame.line,
        "lines": [
            [number, text[:_WIDEST_LINE], exact(made[number]) if number in made else None]
            for number, text in enumerate(lines, first)
        ],
    }
