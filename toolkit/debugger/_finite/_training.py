"""A run of the step log, as the search for a spike's cause reads it."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from ... import runtime
from ..._progress import report
from ...analysis import (
    Counterparts,
    Moment,
    OpenStep,
    ScanSteps,
    TrainingSteps,
    label,
    scanned_loss,
)
from ...errors import NoHistoryError
from ...graph import Graph, Tensor, is_float, upstream, variable_of, walk
from ...replay import Recording
from .._series import Across


def training_steps(timeline: runtime.RunSteps) -> TrainingSteps | None:
    """Its steps or, where each holds a training loop, those iterations. None if it has no loss."""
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
    loss = _loss_of(timeline, reader, parts[0])
    return loss and LoggedSteps(timeline, reader, parts[0], loss)


def _differentiated(graph: Graph) -> list[Tensor]:
    return list(dict.fromkeys(t.loss for node in walk(graph.body) for t in node.outputs if t.loss))


def _loss_of(
    timeline: runtime.RunSteps, reader: runtime.StepReader, part: runtime.StepPart
) -> Tensor | None:
    """The one number that was asked about, or else what the step differentiated."""
    graph = reader.graph(part)
    losses = _differentiated(graph)
    asked = [reader.tensor_at(part, place.address_in(part.step)) for place in timeline.asked.places]
    if len(asked) == 1 and asked[0] and is_float(asked[0]) and not asked[0].shape:
        return asked[0]
    made = (tensor for node in graph.body.nodes for tensor in node.outputs)
    numbers = [tensor for tensor in made if is_float(tensor) and not tensor.shape]
    logged = [tensor for tensor in numbers if reader.logged(part, tensor) is not None]
    own = [loss for loss in losses if loss in numbers]
    from_loops = [tensor for tensor in logged if _is_loss(tensor, losses)]
    found = [loss for loss in own if loss in logged] or own or from_loops
    return next(iter(found or ([] if losses else logged)), None)


def _is_loss(tensor: Tensor, losses: list[Tensor]) -> bool:
    """Whether it is a loss or is made of one, as the mean over micro-batches is."""
    ends = {(loss.node.enclosing() or [loss.node])[0] for loss in losses}
    behind = upstream(
        [tensor], lambda t: () if t.node in ends or t.phase != "forward" else t.node.inputs
    )
    return not losses or any(t.node in ends for t in behind)


class LoggedSteps(TrainingSteps):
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
        self._parts = functools.lru_cache(256)(reader.parts)
        self._places = functools.cache(Counterparts)
        logged = Across(timeline, reader).logged(part, graph, loss)
        self._curve = np.array([*logged], int), np.array([*logged.values()])
        asked = dict(zip(timeline.asked.places, timeline.asked.names))
        own = (
            x for at, x in asked.items() if reader.tensor_at(part, at.address_in(part.step)) is loss
        )
        self.name = variable_of(loss.node) or next(own, None) or label(loss)
        self.is_loss = _is_loss(loss, _differentiated(graph))

    def __len__(self) -> int:
        return len(self._timeline)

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
        ours, theirs = (self._places(self._reader.graph(x).body) for x in (self._part, parts[0]))
        return ours.made(self._loss, theirs)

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
        wanted = {t: i for i, t in enumerate(graph.inputs) if state or t not in links}
        inputs = dict(zip(wanted, reader.arguments(part, list(wanted.values()))))
        self.doubt = self.doubt or reader.doubt
        return OpenStep(number, code, inputs, links)

    def share_fed(self, number: int) -> float:
        if not (self.has(number) and self.has(number - 1)):
            return 1.0
        graphs = [self._reader.graph(self._parts(n)[0]) for n in (number, number - 1)]
        ours, theirs = (self._places(graph.body) for graph in graphs)
        pairs = ((tensor, ours.read(tensor, theirs)) for tensor in graphs[0].inputs)
        shapes = ((a.shape, b.shape) for a, b in pairs if b and a.shape and b.shape and b.shape[0])
        return min((a[0] / b[0] for a, b in shapes if a[1:] == b[1:]), default=1.0)

    def moment(self, number: int) -> Moment:
        return Moment(number)

    def recording(self, number: int) -> Recording:
        return self._timeline.recording(number)
