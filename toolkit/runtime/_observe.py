"""Recording one call for the debugger, and watching the steps of a loop."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs, tracing
from ..graph import Missing, Origin, argument_names
from ._array import force, is_lazy
from ._assemble import Assembly, positions, value_of
from ._dispatch import snapshot
from ._history import History, unbox
from ._mode import recording
from ._recording import Recording
from ._session import OBSERVERS
from ._steps import Step
from ._twins import told_apart


def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Recording]:
    """Run `fn` once, with its effects, and keep every operation. An error is kept, not raised."""
    with jaxprs.eagerly():
        args, kwargs = told_apart(args, kwargs)
    result, _, finish = record_later(fn, *args, **kwargs)
    return result, finish()


def record_later(
    fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Exception | None, Callable[[], Recording]]:
    """As `record`, but it gives the error, and a function that builds the recording if asked."""
    history, result, error = History(bounded=False), None, None
    # A float that is a new object can be told from equal ones wherever it is used.
    args = tuple(x * 1.0 if type(x) is float else x for x in args)
    kwargs = {name: x * 1.0 if type(x) is float else x for name, x in kwargs.items()}
    named = zip(argument_names(fn, args, kwargs), jax.tree.leaves((args, kwargs)))
    with jaxprs.eagerly():
        arguments = [(name, x, history.box(snapshot(x))) for name, x in named if _is_array(x)]
    with recording(history, 1, private=True) as session:
        try:
            result = fn(*args, **kwargs)
        except Exception as raised:
            error = raised
    numbers = jax.tree.map(lambda x: x if _is_array(x) else None, result)
    leaves, structure = jax.tree.flatten(numbers)
    try:
        values = list(map(force, leaves))
    except RuntimeError as raised:
        error, values = raised, [Missing(str(raised))] * len(leaves)

    def finish() -> Recording:
        assembly = Assembly()
        for name, x, box in arguments:
            assembly.argument(name, x, unbox(box))
        assembly.add([Step(0, 0, session.recorded, False, None, list(history.segments))])
        recorder = assembly.recorder
        tensors = [
            assembly.find(x) or recorder.constant(force(x), jaxprs.typeof(x), Origin())
            for x in leaves
        ]
        return Recording(recorder.finish(tensors, structure), tuple(values), None, error)

    weakref.finalize(finish, history.release)
    if error is None:
        result = jax.tree.map(
            lambda x: force(x) if is_lazy(x) and x._segment.session is session else x, result
        )
    return result, error, finish


def _is_array(x: Any) -> bool:
    return (
        isinstance(x, jax.Array | float)
        or tracing.is_ref(x)
        or (isinstance(x, np.ndarray) and x.dtype.kind not in "OSUMm")
    )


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
        if observer in OBSERVERS:
            OBSERVERS.remove(observer)

    OBSERVERS.append(observer)
    return stop


def _wiring(step: Step, segment: Any) -> Hashable:
    """Which of a trace's inputs come from the same step, or are one array."""
    first: dict[Any, int] = {}
    order = {other: i for i, other in enumerate(step.segments)}
    return tuple(
        (order[link[0]], link[1]) if link and link[0] in order else first.setdefault(id(box), i)
        for i, (link, box) in enumerate(zip(segment.links, segment.inputs))
    )
