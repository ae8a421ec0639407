"""Choosing the results to start from, and the one cause to blame, across steps too."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from ..._values import is_inexact
from ...errors import UnavailableError
from ...graph import CONSTANT, INPUT, Loop, Missing, Node, Tensor, ancestors, is_callback
from ._backtrack import Backtrack
from ._compiled_only import narrow
from ._elements import only, to_host
from ._trail import PASSING, Cause, Hop, Kind, Position, Suspects

if TYPE_CHECKING:
    from ...debugger._base import BaseDebugger as Debugger

_NO_HISTORY = (
    "It was captured, or made by code that leaves no history, such as NumPy's or a function "
    "compiled ahead of time. For the latter, use the jitted function itself."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """The cause to blame, and what else the explanation needs."""

    debugger: Debugger
    cause: Cause
    mask: Cause | None = None  # For an infinity that turned into NaN: where it was written.
    later: tuple[Finding, ...] = ()  # The later steps that were given the bad value.
    problem: str | None = None  # Why the walk could not be made.

    @property
    def is_harmless(self) -> bool:
        """Whether it is an infinity that was meant, or a NaN that only holds a place."""
        hops = list(self.cause.hop.path())
        return self.cause.kind == Kind.WRITTEN and (
            not np.isnan(hops[-1].value)
            or all(hop.tensor.node.op in (CONSTANT, *PASSING) for hop in hops)
        )


def search(debugger: Debugger, slots: slice = slice(None)) -> Finding | None:
    """What to blame for these of a run's results, or None when they are finite."""
    fallback = None
    for tensor, array in _bad_results(debugger, slots):
        nan = np.isnan(array)
        finding = _from_result(debugger, tensor, array, nan if nan.any() else np.isinf(array))
        if not finding.is_harmless and not finding.problem:
            return finding
        fallback = (
            finding if not fallback or fallback.is_harmless > finding.is_harmless else fallback
        )
    return fallback


def search_from(
    debugger: Debugger, scope: Position, tensor: Tensor, flow: Suspects
) -> Finding | None:
    """What to blame for some elements of a tensor, or None when the replay has them finite."""
    causes = Backtrack(scope, tensor, flow).causes
    if is_inexact(tensor.dtype):
        causes = [cause for cause in causes if cause.kind != Kind.COMPARED]
    inputs = [cause for cause in causes if cause.node.op == INPUT and cause.kind == Kind.INPUT]
    meant = []
    for cause in sorted(inputs, key=lambda cause: not np.isnan(cause.hop.value)):
        if (earlier := _earlier(debugger, cause)) is None:
            continue
        if earlier.cause.kind == Kind.WRITTEN and _is_mask(earlier, cause):
            meant.append(cause)
        elif not _prepares_data(earlier, debugger):
            return dataclasses.replace(earlier, later=(*earlier.later, Finding(debugger, cause)))
    causes = [dataclasses.replace(c, kind=Kind.WRITTEN) if c in meant else c for c in causes]
    causes.sort(key=lambda cause: cause.kind)
    if not causes:
        return None
    mask = next((cause for cause in causes if cause.kind == Kind.WRITTEN), None)
    return Finding(debugger, _prefer_derivative(debugger, causes), mask)


def loss_is_finite(debugger: Debugger) -> bool:
    """Whether the run differentiated something, and all that it differentiated was finite."""
    losses = {t.loss for node in debugger.graph.body.nodes for t in node.outputs if t.loss}
    try:
        values = [debugger.replay.value(loss) for loss in losses if not loss.node.parent]
    except UnavailableError:
        return False
    return bool(values) and all(np.isfinite(to_host(value)).all() for value in values)


def _prefer_derivative(debugger: Debugger, causes: list[Cause]) -> Cause:
    """The first cause, unless the loss discards it and the same line's derivative fails too."""
    best = causes[0]
    if best.kind == Kind.MADE and best.hop.tensor.phase == "forward":
        for other in causes[1:]:
            same = other.kind == best.kind and other.node.frame == best.node.frame
            if same and loss_is_finite(debugger):
                return other
    return best


def _earlier(debugger: Debugger, cause: Cause) -> Finding | None:
    """The cause in the step at which the element went bad or, if it spread, its array did."""
    tensor, index = cause.hop.tensor, cause.hop.index
    if math.prod(tensor.shape) > 1 and (recording := debugger.recording.gone_bad(tensor, index)):
        alone = type(debugger)(dataclasses.replace(recording, gone_bad=lambda *_: None))
        scope, flow = Position(alone.replay), Suspects(only(index, tensor.shape))
        with contextlib.suppress(UnavailableError):
            finding = search_from(alone, scope, alone.graph.outputs[0], flow)
            if finding and finding.cause.kind == Kind.MADE:
                return finding
    recording = debugger.recording.gone_bad(tensor, None)
    return search(type(debugger)(recording), slice(1)) if recording else None


def _is_mask(earlier: Finding, given: Cause) -> bool:
    """Whether a written infinity was meant. One +inf that is set among data is a bad element."""
    ops = {hop.tensor.node.op for hop in earlier.cause.hop.path()}
    stray = given.hop.value == np.inf and not ops.isdisjoint(("scatter", "dynamic_update_slice"))
    return not np.isnan(given.hop.value) and not stray


def _prepares_data(earlier: Finding, later: Debugger) -> bool:
    """Whether other code than the loop's only handed on a bad value, which makes it a bad batch."""
    if earlier.cause.kind not in (Kind.INPUT, Kind.WRITTEN) or earlier.later:
        return False
    hops = [hop.tensor for hop in earlier.cause.hop.path() if hop.tensor.node.inputs]
    lines = {node.frame for node in later.graph.nodes if node.inputs}
    return all(tensor.phase != "backward" and tensor.node.frame not in lines for tensor in hops)


def _from_result(
    debugger: Debugger, tensor: Tensor, array: np.ndarray, mask: np.ndarray
) -> Finding:
    scope, flow = Position(debugger.replay), Suspects(np.asarray(mask))
    try:
        finding = search_from(debugger, scope, tensor, flow)
        if finding and finding.cause.kind == Kind.INPUT and tensor.node.op == CONSTANT:
            return dataclasses.replace(finding, problem=_NO_HISTORY)
        if finding and finding.cause.kind == Kind.MADE:
            return _behind_a_loops_test(finding) or finding
        return finding or Finding(debugger, narrow(scope, flow.hop(scope, tensor, array)))
    except UnavailableError as error:
        hop = flow.over(mask, tensor.node).hop(scope, tensor, array)
        stuck = Finding(debugger, Cause(Kind.MADE, scope, hop), problem=str(error))
        return _behind_callbacks(debugger, hop) or stuck


def _behind_a_loops_test(finding: Finding) -> Finding | None:
    """What made a NaN that ended an earlier `while_loop`, and so left its results unfinished."""
    cause = finding.cause
    tensors = [cause.hop.tensor]
    for scope in cause.scope.outward():
        for node in ancestors(scope.replay.body.nodes, tensors):
            if not (isinstance(loop := node.inner, Loop) and loop.test) or node is tensors[0].node:
                continue
            tested = set(ancestors(loop.test.nodes, loop.test.results))
            for parameter, tensor in zip(loop.test.parameters[loop.test_consts :], node.outputs):
                if parameter in tested and is_inexact(tensor.dtype):
                    flow = Suspects(np.asarray(np.isnan(scope.array(tensor))), cause.hop, node)
                    if flow.mask.any():
                        return search_from(finding.debugger, scope, tensor, flow)
        tensors = list(scope.node.outputs) if scope.node else []
    return None


def _behind_callbacks(debugger: Debugger, result: Hop) -> Finding | None:
    """What spoiled an operand of a callback that the result needs, and that cannot be rerun."""
    for node in filter(is_callback, ancestors(debugger.graph.body.nodes, [result.tensor])):
        for operand in (tensor for tensor in node.inputs if is_inexact(tensor.dtype)):
            flow = Suspects(np.ones(operand.shape, bool), result, node)
            with contextlib.suppress(UnavailableError):
                if finding := search_from(debugger, Position(debugger.replay), operand, flow):
                    return finding
    return None


def _bad_results(debugger: Debugger, slots: slice) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Those of the forward pass first, since its faults spoil the gradients too. Then NaN."""
    graph, found = debugger.graph, []
    order = _order(graph.body.nodes)
    for tensor, value in list(zip(graph.outputs, debugger.recording.results))[slots]:
        if not is_inexact(tensor.dtype):
            continue
        if isinstance(value, Missing) or (isinstance(value, jax.Array) and value.is_deleted()):
            value = debugger.replay.value(tensor)
        if not np.isfinite(array := to_host(value)).all():
            if tensor.node.op == CONSTANT:
                tensor = _read_by_host(debugger, array) or tensor
            late, position = order[tensor.node]
            found.append(((late, not np.isnan(array).any(), position), tensor, value))
    found.sort(key=lambda entry: entry[0])
    return ((tensor, to_host(value)) for _, tensor, value in found)


def _read_by_host(debugger: Debugger, array: np.ndarray) -> Tensor | None:
    """The tensor behind a result such as `float(loss)`: the last that has the same values."""
    tensors = (
        t for node in reversed(debugger.graph.body.nodes) if node.inputs for t in node.outputs
    )
    for tensor in tensors:
        if is_inexact(tensor.dtype) and tensor.shape == array.shape:
            with contextlib.suppress(UnavailableError):
                values = to_host(debugger.replay.value(tensor))
                if np.allclose(values, array, equal_nan=True):
                    return tensor
    return None


def _order(nodes: tuple[Node, ...]) -> dict[Node, tuple[bool, int]]:
    """For each node, whether it depends on derivative code, and its position."""
    order: dict[Node, tuple[bool, int]] = {}
    for position, node in enumerate(nodes):
        late = node.phase == "backward" or any(order[tensor.node][0] for tensor in node.inputs)
        order[node] = late, position
    return order
