"""Marking the tensors that Python read in the middle of a run, for what an edit makes of them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence

from ...graph import Graph, Tensor, set_fields
from .._instructions import index_of, is_scalar
from .._runs import DataFlow
from .._segment import SHIFT
from ._from_log import Spans, segments_of
from ._to_graph import Assembly, input_key


def mark_reads(flow: DataFlow, spans: Spans, assembly: Assembly, graph: Graph) -> None:
    """Set `read_after`. For a tensor that the graph leaves out, set it on those that it is from."""
    if not spans:
        return
    first, last = min(spans), max(spans)
    start, end = (first << SHIFT) + spans[first].start, (last << SHIFT) + spans[last].stop
    if not (reads := list(flow.log.reads_between(start, end))):
        return
    order = {node: i for i, node in enumerate(graph.body.nodes)}
    results = (pair for pair in assembly.results().items() if pair[0].node in order)
    made = sorted((flow.maker(at), order[t.node]) for t, at in results if isinstance(at, int))
    latest = [len(graph.inputs) - 1, *(index for _, index in made)]
    latest = list(itertools.accumulate(latest, max))
    seen: set[object] = set()  # The earliest read of a tensor is the one that counts.
    for position, address in reads:
        until = latest[bisect.bisect_left(made, (position,))]
        tensors = list(_assembled(flow, assembly, address, start, seen))
        while tensors and until >= 0:
            if (tensor := tensors.pop()) not in seen:
                seen.add(tensor)
                if tensor.node in order:
                    set_fields(tensor, read_after=graph.body.nodes[until].outputs[0])
                else:
                    tensors += tensor.node.inputs


def _assembled(
    flow: DataFlow, assembly: Assembly, address: int, start: int, seen: set[object]
) -> Iterator[Tensor]:
    """The tensor at an address or, if its entry was left out, the nearest ones behind it."""
    todo: list[object] = [address]
    while todo:
        if (key := todo.pop()) in seen:
            continue
        seen.add(key)
        if tensor := assembly.at(key):
            yield tensor
        elif type(key) is int and flow.log.has(key) and (position := flow.maker(key)) >= start:
            todo += _operands(flow, position)


def _operands(flow: DataFlow, position: int) -> Sequence[object]:
    entry, operands = flow.entry(position), flow.instruction(position).operands
    fed = [o for o in operands if not is_scalar(o) and not entry.made_by(o)]
    segments = segments_of(flow.log, {entry.number: range(0)}) if fed else ()
    keys = [input_key(segment, index_of(o)) for segment, _ in segments for o in fed]
    return [*filter(None, map(entry.made_by, operands)), *keys]
