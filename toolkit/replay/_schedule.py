"""Running nodes in order, while holding as few values as the budget asks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from .._compat import Value
from .._progress import report
from ..graph import PureBody, PureNode, Tensor

_MOST_PASSES = 8  # However small the budget, no node is rerun much more often than this.


def execute(
    body: PureBody,
    nodes: Sequence[PureNode],
    known: Mapping[Tensor, Value],
    run: Callable[[PureNode, list[Value]], Sequence[Value]],
    room: float,
) -> Iterator[tuple[PureNode, Sequence[Value]]]:
    """Each node with its outputs. A value is let go after its last reader.

    A forward pass leaves many values waiting for the backward pass. Once they take more than
    `room` bytes, the oldest are dropped, and are computed again when they are next read.
    """
    last = {tensor: i for i, pure in enumerate(nodes) for tensor in pure.inputs}
    idle_from, room = _idle_from(nodes, last, known, room)
    values, waiting, held = dict(known), dict[Tensor, None](), 0
    dropped: list[Tensor] = []  # The last of these will be wanted first.

    def park(tensor: Tensor, wanted: Container[Tensor]) -> None:
        nonlocal held
        waiting[tensor], held = None, held + tensor.nbytes
        while held > room and (oldest := next((t for t in waiting if t not in wanted), None)):
            del waiting[oldest], values[oldest]
            dropped.append(oldest)
            held -= oldest.nbytes

    for i, pure in enumerate(nodes):
        report("Recomputing", i, len(nodes))
        if roots := [tensor for tensor in pure.inputs if tensor not in values]:
            free = room - held - sum(tensor.nbytes for tensor in roots)
            while dropped and free >= dropped[-1].nbytes:
                if (tensor := dropped.pop()) not in values and last[tensor] > i:
                    roots.append(tensor)
                    free -= tensor.nbytes
            again, wanted = body.needed(roots, values.__contains__), set(roots)
            given = {t: values[t] for redone in again for t in redone.inputs if t in values}
            for redone, results in execute(body, again, given, run, float("inf")):
                for tensor, value in zip(redone.outputs, results):
                    if tensor in wanted and tensor not in values:
                        values[tensor] = value
                        park(tensor, pure.inputs)
            del given
        results = run(pure, [values[tensor] for tensor in pure.inputs])
        values.update(pair for pair in zip(pure.outputs, results) if pair[0] not in known)
        yield pure, results
        for tensor in {*pure.inputs, *pure.outputs}:
            if tensor in known or tensor not in values:
                continue
            if last.get(tensor, 0) <= i:
                del values[tensor]
                held -= tensor.nbytes if waiting.pop(tensor, True) is None else 0
            elif idle_from.get(tensor) == i:
                park(tensor, ())


def _idle_from(
    nodes: Sequence[PureNode], last: Mapping[Tensor, int], known: Container[Tensor], room: float
) -> tuple[dict[Tensor, int], float]:
    """The values that wait across the point where most do, with the last use before that point."""
    if room == float("inf") or len(nodes) < 3:
        return {}, room
    change = [0] * len(nodes)
    for i, pure in enumerate(nodes):
        for tensor in pure.outputs:
            if tensor in last and tensor not in known:
                size = tensor.nbytes if isinstance(tensor.nbytes, int) else 0  # It may be symbolic.
                change[i] += size
                change[last[tensor]] -= size
    live = list(itertools.accumulate(change))
    if (peak := max(live)) <= room:
        return {}, room
    top = live.index(peak)
    uses = (
        (t, i) for i, pure in enumerate(nodes[: top + 1]) for t in (*pure.inputs, *pure.outputs)
    )
    return {t: i for t, i in uses if last.get(t, 0) > top}, max(room, peak / _MOST_PASSES)
