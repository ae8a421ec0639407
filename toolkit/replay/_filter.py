"""Testing many tensors with one filter, in one pass over the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from .._progress import report
from .._values import has_inf_or_nan, is_inexact
from ..errors import ExecutionError, UnavailableError
from ..graph import Loop, Missing, Node, Tensor, failure, is_complete
from . import _programs
from ._finite import non_finite
from ._position import enclosing, repeats
from ._replay import Replay

Filter = Callable[[Tensor, Any], Any]

_MANY_TRIPS = 100  # Past this, compiling the tests into a loop is quicker than stepping through it.


@dataclasses.dataclass
class Findings:
    """The tensors that passed in at least one of their runs, and those that could not be tested."""

    passed: set[Tensor] = dataclasses.field(default_factory=set)
    untested: dict[Tensor, str] = dataclasses.field(default_factory=dict)


def passing(replay: Replay, tensors: Collection[Tensor], predicate: Filter) -> Findings:
    """Test tensors at any depth. The verdicts of `has_inf_or_nan` are remembered."""
    with replay.replaying():
        if predicate is has_inf_or_nan:
            return _bad(replay, tensors)
        return _Sweep(tensors, predicate).run(replay)


def _bad(replay: Replay, tensors: Collection[Tensor]) -> Findings:
    verdicts, predicate = replay.verdicts, has_inf_or_nan
    new = [tensor for tensor in tensors if tensor not in verdicts and is_inexact(tensor.dtype)]
    found = _Sweep(new, predicate).run(replay)
    verdicts.update((t, t in found.passed) for t in new if t not in found.untested)
    for tensor in new:
        recorded = replay.as_recorded(tensor)
        if recorded is not None and (bad := predicate(tensor, recorded)) != verdicts.get(tensor):
            if tensor in verdicts:
                replay.departures[tensor] = "only one of the two holds NaN or inf"
            verdicts[tensor] = bad or verdicts.get(tensor, False)
    found.passed.update(filter(verdicts.get, tensors))
    return found


class _Sweep:
    def __init__(self, tensors: Collection[Tensor], predicate: Filter) -> None:
        self._predicate, self._found = predicate, Findings()
        self._wanted = set(tensors)
        self._within: dict[Node, list[Tensor]] = {}
        for tensor in tensors:
            for node in enclosing(tensor.node):
                self._within.setdefault(node, []).append(tensor)

    def run(self, replay: Replay, times: int = 1) -> Findings:
        """Test one run of a body, which is one of about so many `times`."""
        found, nodes = self._found, replay.body.nodes
        own = [
            t for node in nodes for t in node.outputs if t in self._wanted and t not in found.passed
        ]
        holders = [node for node in nodes if node in self._within]
        values = replay.stream(own, keeping={t for node in holders for t in node.inputs})
        if self._predicate is has_inf_or_nan:
            found.passed.update(non_finite(self._present(replay, values), replay.memory.room))
        else:
            found.passed.update(t for t, x in self._present(replay, values) if self._test(t, x))
        for node in holders:
            try:
                self._enter(replay, node, times)
            except UnavailableError as error:
                found.untested.update(dict.fromkeys(self._within[node], str(error)))
        return found

    def _present(
        self, replay: Replay, values: Iterable[tuple[Tensor, Any]]
    ) -> Iterator[tuple[Tensor, Any]]:
        as_is = self._predicate is has_inf_or_nan and not replay.place.shard
        for tensor, value in values:
            try:
                ready = as_is and not isinstance(value, Missing)
                yield tensor, value if ready else replay.present(tensor, value)
            except UnavailableError as error:
                self._found.untested[tensor] = str(error)

    def _test(self, tensor: Tensor, value: Any) -> bool:
        try:
            return bool(self._predicate(tensor, value))
        except Exception as error:
            raise ExecutionError(
                f"The filter raised {type(error).__name__} on {tensor.name} ({tensor.type}): "
                f"{error}. It must give one truth value for any (tensor, value)."
            ) from error

    def _enter(self, replay: Replay, node: Node, times: int) -> None:
        count = replay.iterations(node) if repeats(node) else 1
        many = isinstance(node.inner, Loop) and count * times > _MANY_TRIPS
        if many and self._predicate is has_inf_or_nan and self._compiled(replay, node):
            return
        for trip in range(count + 1):
            report(f"Testing {node.name}", trip, count)
            if isinstance(node.inner, Loop) and node.inner.test:
                self.run(replay.enter(node, trip, test=True), count * times)
            if trip == count or self._found.passed.issuperset(self._within[node]):
                return
            self.run(replay.enter(node, trip), count * times)

    def _compiled(self, replay: Replay, node: Node) -> bool:
        """Test a whole loop in one program, unless some value in it cannot be had."""
        step = replay.plan.of_node[node]
        watched, args = _programs.watched(step), replay.fetch(step.inputs)
        if any(isinstance(x, Missing) for x in args) or not is_complete(step):
            return False
        if not set(watched).issuperset(self._within[node]):
            return False

        def flagged(args: list[Any]) -> Any:
            _programs.run_step(step, args, flags := list[Any]())
            return _programs.joined(flags)

        try:
            flags = replay.place.pick(
                replay.place.launch(("health", step.form), flagged, args, node=node)
            )
        except Exception as error:
            raise UnavailableError(failure(node, error).reason) from error
        bad = {tensor for tensor, flag in zip(watched, np.asarray(flags)) if flag}
        self._found.passed |= bad & self._wanted
        return True
