"""`lt`: the list of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..._display import Cell, Document, Link, OnDemand, Row, Table, Text, counted, size_text
from ...errors import UsageError
from ...graph import Graph, Listed, Tensor, Tree, overview
from ...replay import Filter, Findings, passing
from .._base import BaseDebugger
from .._links import escaped, node_link, tensor_link
from ._parsing import Option, Pattern, command, pattern, suggestion
from ._shared import departure_rows, placement

EXCLUDE = Option(
    "-fenn", "--filter_exclude_node_names", "Keep these nodes from passing -f.", "RE", pattern
)
_HEADER = "#", "Size", "Op", "Tensor"
_ORDERS: dict[str, Callable[[Listed], Any]] = {
    "timestamp": lambda entry: 0,
    "dump_size": lambda entry: size if isinstance(size := entry.nbytes, int) else math.inf,
    "op_type": lambda entry: entry.kind,
    "tensor_name": lambda entry: (
        entry.name.rpartition(":")[0] or entry.name,
        entry.tensors[0].slot,
    ),
}


@command(
    "list_tensors",
    "lt",
    Option("-a", "--all", "Every tensor, constants and unnamed operations too."),
    Option("-f", "--tensor_filter", "Only tensors that pass, such as has_inf_or_nan.", "FILTER"),
    EXCLUDE,
    Option("-n", "--node_name_filter", "Only nodes whose names start with a match.", "RE", pattern),
    Option("-t", "--op_type_filter", "Only operations that start with a match.", "RE", pattern),
    Option("-s", "--sort_by", "The order.", "KEY", default="timestamp", choices=tuple(_ORDERS)),
    Option("-r", "--reverse", "Reverse the order."),
)
def list_tensors(
    debugger: BaseDebugger,
    all: bool,
    tensor_filter: str | None,
    filter_exclude_node_names: Pattern,
    node_name_filter: Pattern,
    op_type_filter: Pattern,
    sort_by: str,
    reverse: bool,
) -> Document:
    """List the layers' outputs and the variables, in execution order.

    Filters look at every tensor, and combine with AND.
    Only -f computes anything. A tensor inside a loop passes if it does in any iteration.
    """
    check_exclusion(tensor_filter, filter_exclude_node_names)
    graph, found = debugger.graph, None
    is_overview = not (all or node_name_filter or op_type_filter or tensor_filter is not None)
    tensors = select(graph, node_name_filter, op_type_filter, filter_exclude_node_names)
    if tensor_filter is not None:
        found = passing(debugger.replay, tensors, find_filter(debugger, tensor_filter))
        tensors = [tensor for tensor in tensors if tensor in found.passed]
    entries = overview(graph) if is_overview else list(map(Listed.of, tensors))
    entries.sort(key=_ORDERS[sort_by])

    def sorter(title: str, key: str) -> Link:
        flags = {"-f": tensor_filter, "-fenn": filter_exclude_node_names}
        flags |= {"-n": node_name_filter, "-t": op_type_filter, "-s": key}
        words = [w for flag, x in flags.items() if x for w in (flag, str(getattr(x, "pattern", x)))]
        return Link(
            title, ("lt", *["-a"] * all, *words, *["-r"] * (key == sort_by and not reverse))
        )

    header = [*map(sorter, ("#", "Size", "Op", "Tensor"), _ORDERS)]
    entries = entries[::-1] if reverse else entries
    if is_overview:
        return overview_list(debugger, entries, header)
    return tensor_list(debugger, [e.tensors[0] for e in entries], tensor_filter, found, header)


def overview_list(
    debugger: BaseDebugger, entries: Sequence[Listed], header: Sequence[Cell] = _HEADER
) -> Document:
    shown = dict.fromkeys(tensor for entry in entries for tensor in entry.tensors)
    blocks = _table(debugger, entries, header)
    if hidden := sum(t not in shown for node in debugger.graph.nodes for t in node.outputs):
        more = f" also lists the {counted(hidden, 'tensor')} with no name of yours."
        blocks += [Row(), Row(Link("lt -a", ("lt", "-a")), Text(more, "dim"))]
    return Document(f"{counted(len(shown), 'tensor')} of layers and variables", blocks, list(shown))


def check_exclusion(tensor_filter: str | None, exclude: Pattern) -> None:
    if exclude and tensor_filter is None:
        raise UsageError("-fenn works only with -f. Try `-f has_inf_or_nan`.")


def find_filter(debugger: BaseDebugger, name: str) -> Filter:
    if name not in debugger.filters:
        raise UsageError(
            f"There is no filter {name[:80]!r}. {suggestion(name, debugger.filters)}"
            f"The filters are {', '.join(debugger.filters)}; add_tensor_filter adds one."
        )
    return debugger.filters[name]


def select(
    graph: Graph, name: Pattern, op: Pattern, exclude: Pattern, dtype: Pattern = None
) -> list[Tensor]:
    return [
        tensor
        for node in graph.nodes
        if (not name or name.match(node.name)) and (not op or op.match(node.op))
        if not (exclude and exclude.match(node.name))
        for tensor in node.outputs
        if not dtype or dtype.match(str(tensor.dtype))
    ]


def tensor_list(
    debugger: BaseDebugger,
    tensors: Sequence[Tensor],
    tensor_filter: str | None = None,
    found: Findings | None = None,
    header: Sequence[Cell] = _HEADER,
) -> Document:
    blocks = _table(debugger, list(map(Listed.of, tensors)), header)
    title = counted(len(tensors), "tensor")
    if found is not None:
        title += f" {'passes' if len(tensors) == 1 else 'pass'} the filter {tensor_filter}"
        if untested := [why for t, why in found.untested.items() if t not in found.passed]:
            note = f"{counted(len(untested), 'tensor')} could not be tested. {untested[0]}"
            blocks += [Row(), Row(Text(note, "dim"))]
        blocks += departure_rows(debugger)
    return Document(title, blocks, list(tensors))


def tree_list(debugger: BaseDebugger, tree: Tree) -> Document:
    """The leaves of a tree, to pick from."""
    entries = [Listed.of(tensor, name) for name, tensor in tree.named().items()]
    title = f"{tree.name} is a tree of {counted(len(entries), 'array')}. Pick one:"
    return Document(title, _table(debugger, entries, _HEADER), tree.tensors)


def _table(
    debugger: BaseDebugger, entries: Sequence[Listed], header: Sequence[Cell]
) -> list[Row | Table]:
    graph = debugger.graph
    position = {node: i for i, node in enumerate(graph.nodes)}
    sharded = (entry.tensors[0] for entry in entries if entry.tensors[0].sharding)
    has_shards = any(placement(debugger, t) for t in (*graph.inputs, *graph.outputs, *sharded))
    # Rows are made later, when the debugger may have moved to another step.
    shardings = [
        "" if entry.is_tree else placement(debugger, entry.tensors[0])
        for entry in (entries if has_shards else ())
    ]

    def row(i: int) -> Sequence[Cell]:
        entry = entries[i]
        node, size = entry.tensors[-1].node, entry.nbytes
        is_own = entry.name == entry.tensors[0].name
        return (
            str(position.get(node, "")),
            size_text(size) if isinstance(size, int) else f"{size} B",
            entry.kind if entry.is_tree else Link(entry.kind, node_link(node).runs),
            entry.type,
            tensor_link(entry.tensors[0])
            if is_own
            else Link(entry.name, ("pt", escaped(entry.name))),
            *shardings[i : i + 1],
        )

    titles = [*header[:3], "Type", header[3], *["Sharding"] * has_shards]
    return [Table(titles, OnDemand(row, range(len(entries))))] if entries else []
