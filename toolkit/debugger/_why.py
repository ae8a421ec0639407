"""Asking the blame search about a debugger's run: its results, or any one tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._values import is_inexact
from ..analysis import PASSING, Position, Suspects, failed_check, search, search_from
from ..errors import UsageError
from ..graph import INPUT, Tensor
from ..replay import Iteration, available, choose, enclosing, renumber, replaying, runs
from ._base import BaseDebugger
from ._diagnosis import Diagnosis, diagnose

_CARRYING = {*PASSING, "device_put", "dynamic_update_slice", "max", "min", "scatter", "select_n"}


def why_run(debugger: BaseDebugger) -> Diagnosis | None:
    """The diagnosis of a run's failed check, or else of its results."""
    with _looking():
        if failed := failed_check(Position(debugger.replay), debugger.recording):
            scope, flag = failed
            finding = search_from(debugger, scope, flag, Suspects(scope.array(flag)))
        else:
            finding = search(debugger) if debugger.recording.error is None else None
        return diagnose(finding) if finding else None


def why_tensor(
    debugger: BaseDebugger, tensor: Tensor, iteration: Iteration = None, part: Any = ...
) -> Diagnosis | None:
    """The diagnosis of any tensor, or of the `part` that an index picks, in its first bad run."""
    if not is_inexact(tensor.dtype):
        return None
    mask = np.zeros(tensor.shape, bool)
    mask[part] = True
    with _looking():
        for choice, _ in runs(debugger.replay, tensor, choose(tensor, iteration)):
            scope = Position(debugger.replay)
            for outer in enclosing(tensor.node):
                scope = scope.enter(outer, renumber(outer, choice.get(outer, 0)))
            if tensor.node not in scope.replay.body.nodes:
                raise UsageError(f"{tensor.name} is in a loop's test. Ask about the loop's carry.")
            if excerpt := scope.excerpt(tensor):
                available(tensor.name, excerpt)
            nan = mask & np.isnan(scope.array(tensor))
            if finding := search_from(
                debugger, scope, tensor, Suspects(nan if nan.any() else mask)
            ):
                return diagnose(finding)
    return None


def passes_infinity_on(debugger: BaseDebugger, slot: int) -> bool:
    """Whether a result's only bad elements are infinities that it takes straight from an input."""
    with _looking():
        finding = search(debugger, slice(slot, slot + 1))
    hops = list(finding.cause.hop.path()) if finding else []
    carried = (hop.tensor.node.inner or hop.tensor.node.op in _CARRYING for hop in hops[1:])
    return (
        bool(hops) and hops[0].tensor.node.op == INPUT and np.isinf(hops[-1].value) and all(carried)
    )


@contextlib.contextmanager
def _looking() -> Iterator[None]:
    with replaying(), np.errstate(all="ignore"):
        yield
