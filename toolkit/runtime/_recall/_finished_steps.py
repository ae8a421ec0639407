"""Handing each step of a loop to an observer, such as `summaries`, as soon as it has ended."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax

from ...replay import Recording
from .._segment import Step
from .._state import RUNTIME
from ._to_graph import Assembly, positions, value_of


@dataclasses.dataclass(frozen=True)
class FinishedStep:
    """One step of a loop, as `on_step` hands it over."""

    number: int
    key: Hashable  # Equal for steps with the same graph.
    _step: Step
    _plans: dict[Hashable, list[tuple[int, int]]]

    def recording(self) -> Recording:
        """The whole step. Python's numbers are inputs of its graph, since they may change."""
        assembly = Assembly(scalars_as_inputs=True)
        assembly.add([self._step])
        graph = assembly.recorder.finish((), jax.tree.structure(()))
        sources = [assembly.sources[tensor] for tensor in graph.inputs]
        if len(self._plans) > 64:
            self._plans.clear()
        self._plans[self.key] = [(self._step.segments.index(s), o) for s, o in sources]
        return Recording(graph, (), self.number)

    def arguments(self) -> tuple[Any, ...]:
        """The values of the inputs of that graph, without building it again."""
        if self.key not in self._plans:
            self.recording()
        return tuple(value_of(self._step.segments[i], o) for i, o in self._plans[self.key])


def on_step(callback: Callable[[FinishedStep], None]) -> Callable[[], None]:
    """Call back after each step, with lazy tracing off. Returns the function that stops this."""
    plans: dict[Hashable, list[tuple[int, int]]] = {}

    def observer(step: Step) -> None:
        key = tuple(
            (s if s.stored else s.pattern, span, s.trail[2 * span.start].line, _wiring(step, s))
            for s, span in positions(step)
        )
        callback(FinishedStep(step.number, key, step, plans))

    def stop() -> None:
        if observer in RUNTIME.on_step:
            RUNTIME.on_step.remove(observer)

    RUNTIME.on_step.append(observer)
    return stop


def _wiring(step: Step, segment: Any) -> Hashable:
    """Which of a trace's inputs come from the same step, or are one array."""
    first: dict[Any, int] = {}
    order = {other: i for i, other in enumerate(step.segments)}
    return tuple(
        (order[link[0]], link[1]) if link and link[0] in order else first.setdefault(id(box), i)
        for i, (link, box) in enumerate(zip(segment.links, segment.inputs))
    )
