"""The panes that say what a node reads, what reads it, and where it was written."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ..._display import Cell, Document, Link, Table, Text
from ...graph import IDENTITY, Graph, Node, Sources, Tensor, flows, inputs_across, operands_of
from ...viz import literal_text
from ...viz.widgets import Reply
from .._links import exact, node_link

_MOST_LISTED = 40
_CONTEXT = 40  # Lines of source on each side.
_WIDEST_LINE = 300


def connections(graph: Graph, subject: Node | Tensor) -> Document:
    """What feeds one tensor, what reads it, and its partners across the backward pass.

    The subject is a node only if that has no outputs. "outputs" leads to a node's other slots.
    """
    node, tensor = (subject.node, subject) if isinstance(subject, Tensor) else (subject, None)
    results = [source for source, to in flows(node) if to is tensor and source.node.parent is node]
    groups: dict[str, list[Node | Tensor]] = {
        "inputs": [*((tensor and operands_of(tensor)) or inputs_across(node))],
        "outputs": [*node.outputs],
        "read by": [*_readers(graph, tensor)] if tensor else [],
        "gradient": [tensor.cotangent] if tensor and tensor.cotangent else [],
        "derivative of": [node.differentiates] if node.differentiates else [],
        "inside": [node.parent] if node.parent else [],
        "body gives": [*results],
    }
    rows: list[list[Cell]] = []
    scope = node.name.rpartition("/")[0]
    for word, parts in groups.items():
        for i, part in enumerate(parts[:_MOST_LISTED]):
            rows.append(
                [Text("" if i else word, "dim"), _link(part, scope), Text(_brief(part), "dim")]
            )
        if (more := len(parts) - _MOST_LISTED) > 0:
            command = ("lo",) if word == "read by" else ("ni", "-a")
            rows.append(["", Link(f"{more:,} more", (*command, exact(subject))), ""])
    return Document("", [Table((), rows)])


def _link(part: Node | Tensor, scope: str) -> Link:
    """The pane is narrow, so the selection's own scope is left out of a name."""
    link = node_link(part)
    tail = link.text.removeprefix(f"{scope}/")
    return Link(f"…/{tail}", link.runs) if scope and tail != link.text else link


def _readers(graph: Graph, tensor: Tensor) -> Iterator[Node | Tensor]:
    """The nodes that read it. Of a `name` with several slots, only the slots that it feeds."""
    for node in dict.fromkeys(graph.readers.get(tensor, ())):
        if node.op == IDENTITY and len(node.outputs) > 1:
            yield from (output for output in node.outputs if tensor in operands_of(output))
        else:
            yield node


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

    def around(self, node: Node) -> Reply | None:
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
