"""The panes that say what a node reads, what reads it, and where it was written."""

from __future__ import annotations

import functools
from typing import Any

from ..._display import Document, Link, Table, Text
from ...graph import Graph, Node, Tensor
from ...viz import literal_text
from .._commands import exact, node_link
from .._sources import Sources

_MOST_LISTED = 40
_CONTEXT = 40  # Lines of source on each side.
_WIDEST_LINE = 300


def connections(graph: Graph, node: Node) -> Document:
    """A node's inputs, outputs and readers, and its partners across the backward pass."""
    readers = [r for tensor in node.outputs for r in graph.readers.get(tensor, ())]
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


class SourcePane:
    def __init__(self, graph: Graph, sources: Sources) -> None:
        self._graph, self._sources = graph, sources

    @functools.cached_property
    def _made(self) -> dict[tuple[str, int, str], Node]:
        """The last node of each phase that each line made, itself or through what it called."""
        last = {(node.stack, node.phase): i for i, node in enumerate(self._graph.nodes)}
        return {
            (frame.file, frame.line, phase): self._graph.nodes[i]
            for (stack, phase), i in sorted(last.items(), key=lambda item: item[1])
            for frame in stack
        }

    def around(self, node: Node) -> dict[str, Any] | None:
        """The lines round a node's own. Each names a node made there, in this phase if it can."""
        if (frame := node.frame) is None:
            return None
        first, rows = max(frame.line - _CONTEXT, 1), []
        lines = self._sources.lines(frame.file)[first - 1 : frame.line + _CONTEXT]
        for number, text in enumerate(lines, first):
            found = (self._made.get((frame.file, number, p)) for p in (node.phase, "forward"))
            rows.append([number, text[:_WIDEST_LINE], next(map(exact, filter(None, found)), None)])
        label = f"{self._sources.short_label(frame.file)}:{frame.line}"
        return {"label": label, "line": frame.line, "lines": rows}
