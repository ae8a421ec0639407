"""`ni`: all about one node."""

from __future__ import annotations

from collections.abc import Sequence

from ..._display import Cell, Document, Row, Table, Text, counted
from ..._values import health
from ...errors import UnavailableError
from ...graph import Loop, Node, Tensor, inputs_across
from .._base import BaseDebugger
from .._links import node_link, source_link, tensor_link
from ._arrays import health_cell, shard_table
from ._parsing import Argument, Option, command
from ._shared import placement

_LONGEST_ATTRIBUTE = 200


@command(
    "node_info",
    "ni",
    Argument("name", "A node, or a tensor such as x:1."),
    Option("-a", "--attributes", "Add the operation's parameters."),
    Option("-d", "--dumps", "Add the health of each output, and of each of its shards."),
    Option("-t", "--traceback", "Add the stack that made the node."),
)
def node_info(
    debugger: BaseDebugger, name: str, attributes: bool, dumps: bool, traceback: bool
) -> Document:
    """Show a node's operation, source line, inputs, outputs and recipients."""
    graph = debugger.graph
    node = graph.node(name)
    readers = dict.fromkeys(r for t in node.outputs for r in graph.readers.get(t, ()))
    blocks: list[Row | Table] = [Table((), _facts(debugger, node))]

    def section(title: str, rows: Sequence[Sequence[Cell]]) -> None:
        heading = Row(Text(title + ":" * bool(rows), "strong"))
        blocks.extend([Row(), heading, Table((), [["", *row] for row in rows])])

    section(counted(len(node.inputs), "input"), [[node_link(t), t.type] for t in node.inputs])
    section(
        counted(len(node.outputs), "output"),
        [[tensor_link(t), t.type, placement(debugger, t)] for t in node.outputs],
    )
    section(counted(len(readers), "recipient"), [[node_link(r), r.op] for r in readers])
    for body in node.bodies:
        title = f"A body of {counted(len(body.nodes), 'node')}, which gives"
        section(title, [[node_link(t), t.type] for t in body.results])
    if attributes:
        rows = [[key, _attribute(value)] for key, value in node.params.items()]
        section(counted(len(rows), "attribute"), rows)
    if dumps:
        blocks += [Row(), Row(Text("Values:", "strong"))]
        blocks += [block for tensor in node.outputs for block in _dump(debugger, tensor)]
    if traceback:
        code = [Text(debugger.sources.line(f.file, f.line).strip(), "code") for f in node.stack]
        stack = [[source_link(debugger, f), f.function, text] for f, text in zip(node.stack, code)]
        section("Traceback, most recent call last" if stack else "No traceback", stack)
    return Document(f"Node {node.name}", blocks, node)


def _facts(debugger: BaseDebugger, node: Node) -> list[list[Cell]]:
    facts: list[list[Cell]] = [["Op:", node.op], ["Device:", node.device or "default"]]
    facts.append(["Phase:", node.phase])
    if frame := node.frame:
        code = Text(debugger.sources.line(frame.file, frame.line).strip(), "code")
        facts.append(["Source:", Row(source_link(debugger, frame), "  ", code)])
    if isinstance(node.inner, Loop) and node.inner.test is None:
        facts.append(["Iterations:", str(node.inner.length)])
    if node.differentiates:
        facts.append(["Differentiates:", node_link(node.differentiates)])
    facts += [["Inside:", Row(node_link(outer), f"  {outer.op}")] for outer in node.enclosing()]
    if not node.inputs:
        facts += [["Takes:", node_link(tensor)] for tensor in inputs_across(node)]
    return facts


def _attribute(value: object) -> str:
    parts = value if isinstance(value, tuple) else (value,)
    if any(hasattr(part, "eqns") for part in parts):
        return counted(len(parts), "jaxpr")
    text = " ".join(str(value).split())
    return text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "…"


def _dump(debugger: BaseDebugger, tensor: Tensor) -> list[Row | Table]:
    try:
        value = debugger.value(tensor)
    except UnavailableError as error:
        return [Row(Text(str(error), "dim"), depth=1)]
    return [
        Row(tensor_link(tensor), "  ", health_cell(health(value)), depth=1),
        *shard_table(value),
    ]
