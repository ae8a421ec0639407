"""Handing each step of a loop to an observer, such as `summaries`, as soon as it has ended."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import jax

from ..._cache import Cache
from ..._compat import Value
from ...replay import Recording, Timeline
from .._segment import Segment, Step
from .._state import RUNTIME
from ._to_graph import Assembly, positions, value_of

# For each structure, where its graph's inputs lie: which of the step's segments, and which operand.
Operands = Cache[Hashable, list[tuple[int, int]]]


class _JustFinished(Timeline):
    """Lazy mode's timeline as an observer sees it, holding only the step that just ended."""

    def __init__(self, step: Step, operands: Operands) -> None:
        self._step, self._operands = step, operands
        self._structure = tuple(
            (s if s.stored else s.pattern, span, s.trail[2 * span.start].line, _wiring(step, s))
            for s, span in positions(step)
        )

    def steps(self) -> list[int]:
        return [self._step.number]

    def structure(self, step: int) -> Hashable:
        return self._structure

    def recording(self, step: int) -> Recording:
        """The whole step. Python's numbers are inputs of its graph, since they may change."""
        self.require(step)
        assembly = Assembly(scalars_as_inputs=True)
        assembly.add([self._step])
        graph = assembly.recorder.finish((), jax.tree.structure(()))
        sources = [assembly.sources[tensor] for tensor in graph.inputs]
        self._operands.put(self._structure, [(self._step.segments.index(s), o) for s, o in sources])
        return Recording(graph, (), step)

    def arguments(self, step: int) -> tuple[Value, ...]:
        self.require(step)
        if self._structure not in self._operands:
            self.recording(step)
        operands = self._operands[self._structure]
        return tuple(value_of(self._step.segments[i], operand) for i, operand in operands)


def on_step(callback: Callable[[Timeline, int], None]) -> Callable[[], None]:
    """Call back after each step that did any work, with lazy mode off. The result stops this."""
    operands: Operands = Cache(64)

    def observer(step: Step) -> None:
        if any(segment.kept for segment in step.segments):
            callback(_JustFinished(step, operands), step.number)

    def stop() -> None:
        if observer in RUNTIME.on_step:
            RUNTIME.on_step.remove(observer)

    RUNTIME.on_step.append(observer)
    return stop


def _wiring(step: Step, segment: Segment) -> Hashable:
    """Which of a segment's inputs come from the same step, or are one array."""
    first: dict[int, int] = {}
    order = {other: i for i, other in enumerate(step.segments)}
    return tuple(
        (order[link[0]], link[1]) if link and link[0] in order else first.setdefault(id(box), i)
        for i, (link, box) in enumerate(zip(segment.links, segment.inputs))
    )
