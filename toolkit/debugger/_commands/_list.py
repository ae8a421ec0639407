"""`lt`: the list of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..._display import Cell, Document, Link, OnDemand, Row, Table, Text, counted, size_text
from ...errors import UsageError
from ...graph import Graph, Tensor
from ...replay import Filter, Findings, passing
from .._base import BaseDebugger
from .._links import node_link, tensor_link
from ._parsing import Option, Pattern, command, pattern, suggestion
from ._shared import departure_rows, placement

EXCLUDE = Option(
    "-fenn", "--filter_exclude_node_names", "Keep these nodes from passing -f.", "RE", pattern
)
_ORDERS: dict[str, Callable[[Tensor], Any]] = {
    "timestamp": lambda tensor: 0,
    "dump_size": lambda tensor: size if isinstance(size := tensor.nbytes, int) else math.inf,
    "op_type": lambda tensor: tensor.node.op,
    "tensor_name": lambda tensor: (tensor.node.name, tensor.slot),
}


@command(
    "list_tensors",
    "lt",
    Option("-f", "--tensor_filter", "Only tensors that pass, such as has_inf_or_nan.", "FILTER"),
    EXCLUDE,
    Option("-n", "--node_name_filter", "Only nodes whose names start with a match.", "RE", pattern),
    Option("-t", "--op_type_filter", "Only operations that start with a match.", "RE", pattern),
    Option("-s", "--sort_by", "The order.", "KEY", default="timestamp", choices=tuple(_ORDERS)),
    Option("-r", "--reverse", "Reverse the order."),
)
def list_tensors(
    debugger: BaseDebugger,
    tensor_filter: str | None,
    filter_exclude_node_names: Pattern,
    node_name_filter: Pattern,
    op_type_filter: Pattern,
    sort_by: str,
    reverse: bool,
) -> Document:
    """List the tensors, in execution order. Filters combine with AND.

    Only -f computes anything. A tensor inside a loop passes if it does in any iteration.
    """
    check_exclusion(tensor_filter, filter_exclude_node_names)
    tensors = select(debugger.graph, node_name_filter, op_type_filter, filter_exclude_node_names)
    found = None
    if tensor_filter is not None:
        found = passing(debugger.replay, tensors, find_filter(debugger, tensor_filter))
        tensors = [tensor for tensor in tensors if tensor in found.passed]
    tensors.sort(key=_ORDERS[sort_by])

    def sorter(title: str, key: str) -> Link:
        flags = {"-f": tensor_filter, "-fenn": filter_exclude_node_names}
        flags |= {"-n": node_name_filter, "-t": op_type_filter, "-s": key}
        words = [w for flag, x in flags.items() if x for w in (flag, str(getattr(x, "pattern", x)))]
        return Link(title, ("lt", *words, *["-r"] * (key == sort_by and not reverse)))

    header = [*map(sorter, ("#", "Size", "Op", "Tensor"), _ORDERS)]
    return tensor_list(
        debugger, tensors[::-1] if reverse else tensors, tensor_filter, found, header
    )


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
    header: Sequence[Cell] = ("#", "Size", "Op", "Tensor"),
) -> Document:
    graph = debugger.graph
    position = {node: i for i, node in enumerate(graph.nodes)}
    telling = (*graph.inputs, *graph.outputs, *(tensor for tensor in tensors if tensor.sharding))
    columns = 5 + any(placement(debugger, tensor) for tensor in telling)
    shardings = [placement(debugger, tensor) for tensor in tensors] if columns > 5 else []

    def row(i: int) -> Sequence[Cell]:
        tensor = tensors[i]
        node, size = tensor.node, tensor.nbytes
        return (
            str(position[node]),
            size_text(size) if isinstance(size, int) else f"{size} B",
            Link(node.op, node_link(node).runs),
            tensor.type,
            tensor_link(tensor),
            *shardings[i : i + 1],
        )

    rows = OnDemand(row, range(len(tensors)))
    titles = [*header[:3], "Type", header[3], "Sharding"][:columns]
    blocks: list[Row | Table] = [Table(titles, rows)] if rows else []
    title = counted(len(tensors), "tensor")
    if found is not None:
        title += f" {'passes' if len(tensors) == 1 else 'pass'} the filter {tensor_filter}"
        if untested := [why for t, why in found.untested.items() if t not in found.passed]:
            note = f"{counted(len(untested), 'tensor')} could not be tested. {untested[0]}"
            blocks += [Row(), Row(Text(note, "dim"))]
        blocks += departure_rows(debugger)
    return Document(title, blocks, list(tensors))
