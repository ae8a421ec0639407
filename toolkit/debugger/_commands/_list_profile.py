"""`lp`: measured times, beside FLOPs and bytes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ..._display import Cell, Document, Row, Table, Text, amount, counted, size_text
from ...errors import UsageError
from ...graph import Node
from ...profile import REPEATS, shard_count, timings
from .._base import BaseDebugger
from .._links import node_link, source_link
from ._parsing import Option, Pattern, command, pattern

_UNITS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
_TIME = r"([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?|inf)(us|µs|ms|s)?"
_BOUND = re.compile(rf"([<>])(=?){_TIME}")
_RANGE = re.compile(rf"([\[(]){_TIME},{_TIME}([\])])")
_METHOD = (
    f"Each node was compiled and timed alone, on this run's values: the best of up to {REPEATS} "
    "runs, times how often it ran. Op time leaves out the cost of launching a program. A loop's "
    "row is the whole loop, and its nodes are timed in its first iteration. Nothing is fused."
)


class TimedNode(NamedTuple):
    """One row, with times in seconds. `start_time` is the sum of the times before it."""

    node: Node
    start_time: float
    op_time: float
    exec_time: float
    runs: int
    flops: int
    bytes: int


def interval(text: str) -> Callable[[float], bool]:
    """Such as `>100us`, `<=2ms` or `[1ms,1s)`. A bare number is in microseconds."""

    def seconds(number: str, unit: str | None) -> float:
        return float(number) * _UNITS[unit or "us"]

    packed = "".join(text.lower().split())
    if match := _BOUND.fullmatch(packed):
        bound = seconds(match[3], match[4])
        low, high = (bound, math.inf) if match[1] == ">" else (-math.inf, bound)
        ends = [bound] if match[2] else []
    elif match := _RANGE.fullmatch(packed):
        low, high = seconds(match[2], match[3]), seconds(match[4], match[5])
        ends = [low] * (match[1] == "[") + [high] * (match[6] == "]")
    if not match or low > high:
        raise UsageError(f"{text[:80]!r} is not an interval such as >100us, <=2ms or [1ms,1s).")
    return lambda time: low < time < high or time in ends


_ORDERS: dict[str, Callable[[TimedNode], Any]] = {
    "node": lambda line: line.node.name,
    "op_type": lambda line: line.node.op,
    "start_time": lambda line: line.start_time,
    "op_time": lambda line: -line.op_time,
    "exec_time": lambda line: -line.exec_time,
    "line": lambda line: (line.node.file or "", line.node.line or 0),
    "flops": lambda line: -line.flops,
    "bytes": lambda line: -line.bytes,
}


@command(
    "list_profile",
    "lp",
    Option("-n", "--node_name_filter", "Only nodes whose name matches.", "RE", pattern),
    Option("-t", "--op_type_filter", "Only nodes whose operation matches.", "RE", pattern),
    Option("-d", "--device_name_filter", "Only nodes on a device that matches.", "RE", pattern),
    Option("-f", "--file_path_filter", "Only nodes from a source that matches.", "RE", pattern),
    Option("-o", "--op_time", "Only op times such as >100us or [1ms,1s).", "INTERVAL", interval),
    Option("-e", "--execution_time", "The same for execution times.", "INTERVAL", interval),
    Option(
        "-s",
        "--sort_by",
        "The order. Costs go from the largest.",
        "KEY",
        str,
        "exec_time",
        [*_ORDERS],
    ),
    Option("-r", "--reverse", "Reverse the order."),
    Option("", "--time_unit", "The unit of times.", "UNIT", str, "us", ("us", "ms", "s")),
)
def list_profile(
    debugger: BaseDebugger,
    node_name_filter: Pattern = None,
    op_type_filter: Pattern = None,
    device_name_filter: Pattern = None,
    file_path_filter: Pattern = None,
    op_time: Callable[[float], bool] | None = None,
    execution_time: Callable[[float], bool] | None = None,
    sort_by: str = "exec_time",
    reverse: bool = False,
    time_unit: str = "us",
) -> Document:
    """Time each node, and list the times with FLOPs, bytes and source lines.

    Every distinct operation is compiled, so on a large graph filter by name, operation or file.
    """
    profile, sources, first = debugger.profile(), debugger.sources, jax.local_devices()[0]
    device = f"{first.platform}:{first.id}"

    def chosen(node: Node) -> bool:
        file = node.file or ""
        tests = [
            (node_name_filter, [node.name]),
            (op_type_filter, [node.op]),
            (device_name_filter, [node.device or device]),
            (file_path_filter, [file, sources.label(file), sources.short_label(file)]),
        ]
        return all(not regex or any(map(regex.match, texts)) for regex, texts in tests)

    nodes = dict.fromkeys(filter(chosen, debugger.graph.nodes))
    measured, lines, clock = timings(debugger.replay, nodes), [], 0.0
    for node in (node for node in nodes if node in measured):
        runs, cost = profile.runs.get(node, 1), profile.costs[node]
        whole, own = (seconds * runs / _shards(node) for seconds in measured[node])
        if (not op_time or op_time(own)) and (not execution_time or execution_time(whole)):
            lines.append(TimedNode(node, clock, own, whole, runs, cost.flops, cost.bytes))
        clock += whole * (node.parent is None)
    lines.sort(key=_ORDERS[sort_by], reverse=reverse)
    listed = {line.node for line in lines}
    outermost = [line for line in lines if listed.isdisjoint(line.node.enclosing())]

    def cells(group: list[TimedNode]) -> list[str]:
        own, whole = sum(x.op_time for x in group), sum(x.exec_time for x in group)
        flops, nbytes = sum(x.flops for x in group), sum(x.bytes for x in group)
        places = {"us": 1, "ms": 3, "s": 6}[time_unit]
        times = (f"{t / _UNITS[time_unit]:,.{places}f} {time_unit}" for t in (own, whole))
        return [*times, amount(flops), size_text(nbytes)]

    header = ["Node", "Op", "Runs", "Op time", "Exec time", "FLOPs", "Bytes", "Source"]
    rows: list[list[Cell]] = [
        [
            node_link(x.node),
            x.node.op,
            f"{x.runs:,}",
            *cells([x]),
            source_link(debugger, x.node.frame),
        ]
        for x in lines
    ]
    total: list[Cell] = [Text("Total", "strong"), "", "", *cells(outermost), ""]
    notes = [Row(Text(note, "dim")) for note in (_METHOD, *profile.notes)]
    return Document(
        f"Times of {counted(len(lines), 'node')}", [*notes, Table(header, [total, *rows])], lines
    )


def _shards(node: Node) -> int:
    """Shards run side by side, and are timed together."""
    return math.prod(map(shard_count, node.enclosing()))
