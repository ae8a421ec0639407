"""Testing many tensors with one filter, in one pass over the graph."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from .._progress import report
from ..errors import ExecutionError, UnavailableError
from ..graph import Body, Loop, Missing, Node, Tensor
from . import _programs
from ._health import has_inf_or_nan, is_inexact
from ._locate import enclosing, repeats
from ._replay import Replay, replaying
from ._schedule import execute
from ._steps import Plan, Step, form_of, is_callback, passes_through

Filter = Callable[[Tensor, Any], Any]

_LONGEST_CHUNK = 128
_SHORTEST_CHUNK = 12


@dataclasses.dataclass
class Findings:
    """The tensors that passed in at least one of their runs, and those that could not be tested."""

    passed: set[Tensor] = dataclasses.field(default_factory=set)
    untested: dict[Tensor, str] = dataclasses.field(default_factory=dict)


def passing(replay: Replay, tensors: Collection[Tensor], predicate: Filter) -> Findings:
    """Test tensors at any depth. `has_inf_or_nan` is compiled in, where nothing is missing."""
    found = Findings()
    if predicate is has_inf_or_nan:
        tensors = [tensor for tensor in tensors if is_inexact(tensor.dtype)]
        if tensors and (verdicts := _compiled_verdicts(replay)):
            found.passed.update(tensor for tensor in tensors if verdicts.get(tensor))
            tensors = [tensor for tensor in tensors if tensor not in verdicts]
    within = collections.defaultdict[Node, list[Tensor]](list)
    for tensor in tensors:
        for node in enclosing(tensor.node):
            within[node].append(tensor)
    _visit(replay, set(tensors), within, predicate, found)
    return found


def _visit(
    replay: Replay,
    wanted: set[Tensor],
    within: dict[Node, list[Tensor]],
    predicate: Filter,
    found: Findings,
) -> None:
    nodes = replay.body.nodes
    own = [t for node in nodes for t in node.outputs if t in wanted and t not in found.passed]
    for tensor, value in replay.stream(own):
        try:
            value = replay.present(tensor, value)
        except UnavailableError as error:
            found.untested[tensor] = str(error)
            continue
        try:
            with replaying():
                if predicate(tensor, value):
                    found.passed.add(tensor)
        except Exception as error:
            raise ExecutionError(
                f"The filter raised {type(error).__name__} on {tensor.name} ({tensor.type}): "
                f"{error}. It must give one truth value for any (tensor, value)."
            ) from error
    for node in filter(within.__contains__, nodes):
        try:
            for inner in _runs(replay, node):
                _visit(inner, wanted, within, predicate, found)
                if found.passed.issuperset(within[node]):
                    break
        except UnavailableError as error:
            found.untested.update(dict.fromkeys(within[node], str(error)))


def _runs(replay: Replay, node: Node) -> Iterator[Replay]:
    count = replay.iterations(node) if repeats(node) else 1
    for trip in range(count + 1):
        report(f"Testing {node.name}", trip, count)
        if isinstance(node.inner, Loop) and node.inner.test:
            yield replay.enter(node, trip, test=True)
        if trip < count:
            yield replay.enter(node, trip)


@dataclasses.dataclass(eq=False)
class _Chunk:
    """Consecutive steps that make one program. Repeated layers share their programs."""

    steps: Sequence[Step]
    inputs: list[Tensor]
    outputs: list[Tensor]

    def run(self, args: Sequence[Any]) -> tuple[list[Any], Any]:
        values, flags = dict(zip(self.inputs, args)), list[Any]()
        _programs.run_steps(self.steps, values, flags)
        return [values[tensor] for tensor in self.outputs], _programs.joined(flags)


def _compiled_verdicts(replay: Replay) -> dict[Tensor, bool]:
    """Whether each tensor holds NaN or inf. It is empty when some value would be a guess."""
    if replay.verdicts is not None:
        return replay.verdicts
    plan = replay.plan
    stored = [step for step in plan.steps if step.node.stored is not None and not step.node.inner]
    given = [*plan.parameters, *(tensor for step in stored for tensor in step.outputs)]
    known = dict(replay.stream(given))
    if any(isinstance(value, Missing) for value in known.values()) or _calls_back(replay.body):
        return {}
    verdicts = {tensor: has_inf_or_nan(tensor, value) for tensor, value in known.items()}

    def run(chunk: _Chunk, args: list[Any]) -> list[Any]:
        form = "health", form_of(chunk.inputs, chunk.steps, chunk.outputs)
        results, flags = replay.place.launch(form, chunk.run, args)
        verdicts.update(zip(_programs.watched(chunk.steps), np.asarray(flags).tolist()))
        return results

    room = replay.memory.room
    try:
        with replaying():
            collections.deque(execute(_chunks(plan, known, room), known, run, room), maxlen=0)
    except Exception:  # As when steps lie on different devices. One by one, each gives its reason.
        return {}
    for tensor in replay.recorded:
        recorded = replay.as_recorded(tensor)
        if recorded is not None and has_inf_or_nan(tensor, recorded) != verdicts.get(tensor, False):
            replay.departures[tensor] = "only one of the two holds NaN or inf"
            verdicts[tensor] = not verdicts.get(tensor)
    replay.verdicts = verdicts
    return verdicts


def _calls_back(body: Body) -> bool:
    """Whether a body has a callback whose results were not kept."""
    return any(
        (is_callback(node) and node.outputs and node.stored is None)
        or any(map(_calls_back, node.bodies))
        for node in body.nodes
        if node.effectful and not passes_through(node)
    )


def _chunks(plan: Plan, known: Collection[Tensor], room: int) -> list[_Chunk]:
    steps = [step for step in plan.steps if step.outputs and step.outputs[0] not in known]
    last = {tensor: step.position for step in steps for tensor in step.inputs}
    chunks = []
    for part in _cut(steps, room):
        made = dict.fromkeys(tensor for step in part for tensor in step.outputs)
        inputs = dict.fromkeys(t for step in part for t in step.inputs if t not in made)
        outputs = [tensor for tensor in made if last.get(tensor, 0) > part[-1].position]
        chunks.append(_Chunk(part, list(inputs), outputs))
    return chunks


def _cut(steps: list[Step], room: int) -> Iterator[list[Step]]:
    """Cut where an earlier chunk's sequence of forms begins again, or when a chunk is full."""
    forms = [step.form for step in steps]
    earlier = collections.defaultdict[tuple[object, ...], list[list[object]]](list)

    def repeated(at: int) -> int:
        chunks = earlier.get(tuple(forms[at : at + _SHORTEST_CHUNK]), ())
        return max((len(c) for c in chunks if forms[at : at + len(c)] == c), default=0)

    start = 0
    while start < len(steps):
        end = start + repeated(start)
        if end == start:
            size, limit = 0, min(start + _LONGEST_CHUNK, len(steps))
            while end < limit and (
                end < start + _SHORTEST_CHUNK or (size < room and not repeated(end))
            ):
                size, end = size + sum(tensor.nbytes for tensor in steps[end].outputs), end + 1
            earlier[tuple(forms[start : start + _SHORTEST_CHUNK])].append(forms[start:end])
        yield steps[start:end]
        start = end
