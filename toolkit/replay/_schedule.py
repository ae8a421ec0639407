"""Running steps in order, while holding as few values as the budget asks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from .._progress import report
from ..graph import Tensor

_MOST_PASSES = 8  # However small the budget, no step is rerun much more often than this.


class Work(Protocol):
    @property
    def inputs(self) -> Sequence[Tensor]: ...

    @property
    def outputs(self) -> Sequence[Tensor]: ...


W = TypeVar("W", bound=Work)


def execute(
    works: Sequence[W],
    known: Mapping[Tensor, Any],
    run: Callable[[W, list[Any]], Sequence[Any]],
    room: float,
) -> Iterator[tuple[W, Sequence[Any]]]:
    """Each piece of work with its outputs. A value is let go after its last reader.

    A forward pass leaves many values waiting for the backward pass. Once they take more than
    `room` bytes, the oldest are dropped, and are computed again when their turn comes.
    """
    last = {tensor: i for i, work in enumerate(works) for tensor in work.inputs}
    idle_from, room = _idle_from(works, last, known, room)
    values, waiting, held = dict(known), dict[Tensor, None](), 0
    dropped: list[Tensor] = []  # The last of these will be wanted first.

    def park(tensor: Tensor, wanted: Container[Tensor]) -> None:
        nonlocal held
        waiting[tensor], held = None, held + tensor.nbytes
        while held > room and (oldest := next((t for t in waiting if t not in wanted), None)):
            del waiting[oldest], values[oldest]
            dropped.append(oldest)
            held -= oldest.nbytes

    for i, work in enumerate(works):
        report("Recomputing", i, len(works))
        if roots := [tensor for tensor in work.inputs if tensor not in values]:
            free = room - held - sum(tensor.nbytes for tensor in roots)
            while dropped and free >= dropped[-1].nbytes:
                if (tensor := dropped.pop()) not in values and last[tensor] > i:
                    roots.append(tensor)
                    free -= tensor.nbytes
            again, wanted = _ancestors(works[:i], roots, values), set(roots)
            given = {t: values[t] for w in again for t in w.inputs if t in values}
            for redone, results in execute(again, given, run, float("inf")):
                for tensor, value in zip(redone.outputs, results):
                    if tensor in wanted and tensor not in values:
                        values[tensor] = value
                        park(tensor, work.inputs)
            del given
        results = run(work, [values[tensor] for tensor in work.inputs])
        values.update(pair for pair in zip(work.outputs, results) if pair[0] not in known)
        yield work, results
        for tensor in {*work.inputs, *work.outputs}:
            if tensor in known or tensor not in values:
                continue
            if last.get(tensor, 0) <= i:
                del values[tensor]
                held -= tensor.nbytes if waiting.pop(tensor, True) is None else 0
            elif idle_from.get(tensor) == i:
                park(tensor, ())


def _idle_from(
    works: Sequence[Work], last: Mapping[Tensor, int], known: Container[Tensor], room: float
) -> tuple[dict[Tensor, int], float]:
    """The values that wait across the point where most do, with the last use before that point."""
    if room == float("inf") or len(works) < 3:
        return {}, room
    change = [0] * len(works)
    for i, work in enumerate(works):
        for tensor in work.outputs:
            if tensor in last and tensor not in known:
                size = tensor.nbytes if isinstance(tensor.nbytes, int) else 0  # It may be symbolic.
                change[i] += size
                change[last[tensor]] -= size
    live = list(itertools.accumulate(change))
    if (peak := max(live)) <= room:
        return {}, room
    top = live.index(peak)
    uses = (
        (t, i) for i, work in enumerate(works[: top + 1]) for t in (*work.inputs, *work.outputs)
    )
    return {t: i for t, i in uses if last.get(t, 0) > top}, max(room, peak / _MOST_PASSES)


def _ancestors(works: Sequence[W], roots: Sequence[Tensor], known: Container[Tensor]) -> list[W]:
    needed, found = set(roots), []
    for work in reversed(works):
        if not needed.isdisjoint(work.outputs):
            found.append(work)
            needed.update(tensor for tensor in work.inputs if tensor not in known)
    return found[::-1]
