"""A run of the step log, as the search for a spike's cause reads it."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from ... import runtime
from ..._cache import Cache
from ..._compat import Value
from ..._progress import report
from ...analysis import (
    Counterparts,
    Moment,
    OpenStep,
    ScanSteps,
    TrainingSteps,
    scanned_loss,
    spikes_of,
)
from ...errors import NoHistoryError
from ...graph import Graph, Tensor, is_float, upstream, walk
from ...replay import Fetcher, Recording, available
from .._series import Across

_MOST_STEPS = 256  # Of which something is remembered.
_MOST_COUNTER_BYTES = 256


def training_steps(
    timeline: runtime.RunSteps, any_number: bool = False, since: int = 0
) -> TrainingSteps | None:
    """Its steps or, where each holds a training loop, those iterations. None if it has no loss.

    With `any_number`, one that was asked about is followed in place of the loss, whatever it is.
    Where each micro-batch has a loss, it follows the first to spike from step `since` on.
    """
    timeline = dataclasses.replace(timeline, whole=True)
    reader, kept = runtime.StepReader(timeline.run), timeline.steps()
    timeline.require(kept[-1] if kept else len(timeline) - 1)
    if len(timeline) == 1:
        recording = timeline.recording(0)
        has_loop = scanned_loss(recording.graph.body, alone=True)
        return ScanSteps(lambda _: recording, kept) if has_loop else None
    if not (parts := reader.parts(kept[-1])):
        return None
    if scanned_loss(reader.graph(parts[0]).body, alone=False):
        return ScanSteps(timeline.recording, kept)
    if (loss := _loss_of(timeline, reader, parts[0], any_number)) is None:
        return None
    groups = ([first, *later] for first, later in reader.repeats(parts[0]).items())
    losses = dict.fromkeys([loss, *next((group for group in groups if loss in group), ())])
    each = [LoggedSteps(timeline, reader, parts[0], tensor) for tensor in losses]

    def first_spike(steps: TrainingSteps) -> float:
        spikes = spikes_of(steps, replay=False)
        return next((spike.step for spike in spikes if spike.last >= since), np.inf)

    return min(each, key=first_spike) if len(each) > 1 else each[0]


def _differentiated(graph: Graph) -> list[Tensor]:
    return list(dict.fromkeys(t.loss for node in walk(graph.body) for t in node.outputs if t.loss))


def _asked(
    timeline: runtime.RunSteps, reader: runtime.StepReader, part: runtime.StepPart
) -> list[Tensor | None]:
    return [reader.tensor_at(part, place.address_in(part.step)) for place in timeline.asked.places]


def _loss_of(
    timeline: runtime.RunSteps, reader: runtime.StepReader, part: runtime.StepPart, any_number: bool
) -> Tensor | None:
    """The loss that was asked about, or else what the step differentiated, or else a number."""
    graph = reader.graph(part)
    losses = _differentiated(graph)
    asked = _asked(timeline, reader, part)
    own = asked[0] if len(asked) == 1 else None
    if own and is_float(own) and not own.shape and (any_number or _is_loss(own, losses)):
        return own
    made = (tensor for node in graph.body.nodes for tensor in node.outputs)
    numbers = [tensor for tensor in made if is_float(tensor) and not tensor.shape]
    logged = [tensor for tensor in numbers if reader.logged(part, tensor) is not None]
    outermost = [loss for loss in losses if loss in numbers]
    from_loops = [tensor for tensor in logged if _is_loss(tensor, losses)]
    found = [loss for loss in outermost if loss in logged] or outermost or from_loops
    return next(iter(found or ([] if losses else logged)), None)


def _is_loss(tensor: Tensor, losses: list[Tensor]) -> bool:
    """Whether it is a loss or is made of one, as the mean over micro-batches is."""
    ends = {(loss.node.enclosing() or [loss.node])[0] for loss in losses}
    behind = upstream(
        [tensor], lambda t: () if t.node in ends or t.phase != "forward" else t.node.inputs
    )
    return not losses or any(t.node in ends for t in behind)


def _is_counter(tensor: Tensor) -> bool:
    """Whether it is like a count of steps or a PRNG key: small, and computed with no rounding."""
    return not is_float(tensor) and not tensor.is_ref and tensor.nbytes <= _MOST_COUNTER_BYTES


class LoggedSteps(TrainingSteps):
    """The updates of a run, without the other parts of its steps, such as a validation."""

    def __init__(
        self,
        timeline: runtime.RunSteps,
        reader: runtime.StepReader,
        part: runtime.StepPart,
        loss: Tensor,
    ) -> None:
        super().__init__()
        self._timeline, self._reader, self._part, self._loss = timeline, reader, part, loss
        self._ranges, graph = timeline.ranges(), reader.graph(part)
        self._parts = functools.lru_cache(_MOST_STEPS)(reader.parts)
        self._counterparts = functools.cache(Counterparts)
        self._fetcher = functools.cache(Fetcher)
        # By step, the inputs that the step before made. Only a counter has its value here.
        self._carried = Cache[int, dict[Tensor, Value | None]](_MOST_STEPS)
        logged = Across(timeline, reader).logged(part, graph, loss)
        self._curve = np.array([*logged], int), np.array([*logged.values()])
        asked = _asked(timeline, reader, part)
        held_as = dict(zip(asked, timeline.asked.names)).get(loss)
        losses = _differentiated(graph)
        self.name, self.is_loss = self._named(
            loss, bool(losses) and _is_loss(loss, losses), held_as
        )
        self.is_all_that_was_asked = asked == [loss]

    def curve(self, replay: bool = True) -> tuple[np.ndarray, np.ndarray]:
        if replay and not self._curve[0].size:  # The steps did not return it.
            numbers, losses = [n for n in self._timeline.steps() if self.has(n)], []
            for done, number in enumerate(numbers):
                report(f"Computing {self.name} again", done, len(numbers))
                losses.append(self.open(number).loss({}))
            self._curve = np.array(numbers, int), np.array(losses)
        return self._curve

    def has(self, number: int) -> bool:
        return any(number in span for span in self._ranges) and bool(self._own_loss(number))

    def _own_loss(self, number: int) -> Tensor | None:
        if not (parts := self._parts(number)):
            return None
        bodies = (self._reader.graph(part).body for part in (self._part, parts[0]))
        return self._counterparts(*bodies).made(self._loss)

    def open(self, number: int, state: bool = True) -> OpenStep:
        number, reader = int(number), self._reader
        if not self.has(number) or not (loss := self._own_loss(number)):
            self._timeline.require(number)
            raise NoHistoryError(
                f"Step {number} does not compute {self.name} as the last one does."
            )
        part, before = self._parts(number)[0], self._parts(number - 1)[:1]
        graph, carried = reader.graph(part), reader.carried(part, *before) if before else {}
        code, links = self._code(graph.body, loss, carried, reader.graph(*before or [part]).body)
        counters = {t: x for t, x in carried.items() if t not in links and _is_counter(t)}
        inputs = {} if state else self._advanced(number, counters)
        unread = {*inputs, *(() if state else links)}
        wanted = {tensor: i for i, tensor in enumerate(graph.inputs) if tensor not in unread}
        inputs.update(zip(wanted, reader.arguments(part, list(wanted.values()))))
        self._carried.put(number, {t: inputs[t] if t in counters else None for t in carried})
        self.doubt = self.doubt or reader.doubt
        return OpenStep(number, code, inputs, links)

    def _advanced(self, number: int, counters: dict[Tensor, Tensor]) -> dict[Tensor, Value]:
        """A step's counters, if they follow from those of the step before and what that was fed.

        So reading a schedule does not replay the model. `counters` gives what made each of them.
        """
        if own := self._carried.get(number):
            return {tensor: own[tensor] for tensor in counters}
        if not counters or (known := self._carried.get(number - 1)) is None:
            return {}
        before = self._parts(number - 1)[0]
        graph = self._reader.graph(before)
        fetcher = self._fetcher(graph.body, tuple(counters.values()))
        read = {graph.inputs[i]: i for i in fetcher.positions}
        if fetcher.refused or any(known[t] is None for t in read if t in known):
            return {}
        fed = {tensor: i for tensor, i in read.items() if tensor not in known}
        values = known | dict(zip(fed, self._reader.arguments(before, list(fed.values()))))
        args = [available(tensor.name, values[tensor]) for tensor in read]
        made = dict(zip(fetcher.tensors, fetcher.program(*args)))
        return {tensor: made[source] for tensor, source in counters.items()}

    def share_fed(self, number: int) -> float:
        if not (self.has(number) and self.has(number - 1)):
            return 1.0
        graph, before = (self._reader.graph(self._parts(n)[0]) for n in (number, number - 1))
        pairs = ((t, self._counterparts(graph.body, before.body).read(t)) for t in graph.inputs)
        shapes = ((a.shape, b.shape) for a, b in pairs if b and a.shape and b.shape and b.shape[0])
        return min((a[0] / b[0] for a, b in shapes if a[1:] == b[1:]), default=1.0)

    def moment(self, number: int) -> Moment:
        return Moment(number)

    def recording(self, number: int) -> Recording:
        return self._timeline.recording(number)
