"""`ps` and `ls`: the source, with the nodes that it made."""

from __future__ import annotations

import collections

from ..._display import Cell, Document, Link, Row, Table, Text, counted
from ..._source import is_user_file
from ...errors import UsageError
from ...graph import Node
from .._base import BaseDebugger
from .._links import node_link, tensor_link
from ._parsing import Argument, Option, Pattern, command, count, pattern


@command(
    "print_source",
    "ps",
    Argument("path", 'A file, the end of its path, or a cell: "cell 4" or 4.', "source"),
    Argument("cell", "The number, after the word cell.", "", required=False),
    Option("-t", "--tensors", "List tensors, in place of nodes."),
    Option("-b", "--line_begin", "The line to start at.", "N", count, 1),
    Option("-m", "--max_elements_per_line", "The most to list under one line.", "N", count, 10),
)
def print_source(
    debugger: BaseDebugger,
    path: str,
    cell: str | None,
    tensors: bool,
    line_begin: int,
    max_elements_per_line: int,
) -> Document:
    """Print a file or a notebook's cell, with the nodes that each line made."""
    path = debugger.sources.find(path if cell is None else f"{path} {cell}")
    label, lines = debugger.sources.label(path), debugger.sources.lines(path)
    made = collections.defaultdict[int, list[Link]](list)
    for node in debugger.graph.nodes:
        if frame := next((f for f in reversed(node.stack) if f.file == path), None):
            made[frame.line] += map(tensor_link, node.outputs) if tensors else [node_link(node)]
    numbers = sorted({*range(1, len(lines) + 1), *made})
    if line_begin > max(numbers, default=1):
        raise UsageError(
            f"{label} has {counted(len(lines), 'line')}, so -b {line_begin} is past its end."
        )
    rows = (
        [] if lines else [Row(Text("Its text cannot be read, so only line numbers follow.", "dim"))]
    )
    for number in (number for number in numbers if number >= line_begin):
        text = lines[number - 1].expandtabs(4) if 0 < number <= len(lines) else ""
        rows.append(Row(Text(f"{number:>5}  ", "dim"), Text(text, "code")))
        links = made.get(number, [])
        if (left := len(links) - max_elements_per_line) > 0:
            words = "ps", label, *["-t"] * tensors, "-b", str(number), "-m", str(len(links))
            links = [*links[:max_elements_per_line], Link(f"... and {left:,} more", words)]
        rows += [Row(Text("       ↳ ", "dim"), link) for link in links]
    return Document(label, rows, {n: [link.text for link in links] for n, links in made.items()})


@command(
    "list_source",
    "ls",
    Option("-p", "--path_filter", "Only sources whose paths start with a match.", "RE", pattern),
    Option("-n", "--node_name_filter", "Only nodes whose names start with a match.", "RE", pattern),
)
def list_source(
    debugger: BaseDebugger, path_filter: Pattern, node_name_filter: Pattern
) -> Document:
    """List the sources that made the graph: yours, and then libraries'."""
    made = collections.defaultdict[str, dict[Node, int]](dict)
    for node in debugger.graph.nodes:
        if not node_name_filter or node_name_filter.match(node.name):
            for frame in node.stack:
                made[frame.file][node] = frame.line
    groups: dict[str, list[list[Cell]]] = {"Your sources": [], "Libraries": []}
    data = {}
    for path in filter(made.__contains__, debugger.sources.paths):
        label, nodes = debugger.sources.label(path), made[path]
        if not path_filter or path_filter.match(path) or path_filter.match(label):
            first, data[label] = str(max(min(nodes.values()), 1)), len(nodes)
            tensors = sum(len(node.outputs) for node in nodes)
            row: list[Cell] = [
                Link(first, ("ps", label, "-b", first)),
                str(len(nodes)),
                str(tensors),
            ]
            group = groups["Your sources" if is_user_file(path) else "Libraries"]
            group.append([*row, Link(label, ("ps", label))])
    tables = [
        Table(("First line", "Nodes", "Tensors", k), rows) for k, rows in groups.items() if rows
    ]
    return Document(counted(len(data), "source"), [b for t in tables for b in (Row(), t)], data)
