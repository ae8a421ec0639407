"""Recording one call for the debugger, and watching the steps of a loop."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs, patches, tracing
from .._source import Origin, argument_names
from ..graph import Missing, set_fields
from ..replay import Recording
from ._array import ON_READ, force, is_lazy
from ._assemble import Assembly, positions, value_of
from ._crossings import Crossings
from ._dispatch import snapshot
from ._history import History, unbox
from ._mode import recording
from ._numpy import Follower, for_jax, plain
from ._session import OBSERVERS
from ._steps import Step
from ._twins import Twins

_JITTED = type(jax.jit(lambda: None))


def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Recording]:
    """Run `fn` once, with its effects, and keep every operation. An error is kept, not raised."""
    result, _, finish = _record(fn, args, kwargs, with_twins=True)
    return result, finish()


def record_later(
    fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Exception | None, Callable[[], Recording]]:
    """As `record`, but it gives the error, and a function that builds the recording if asked.

    `fn` gets the very arrays that are given, so what NumPy computes from them is not recorded.
    """
    # A float that is a new object can be told from equal ones wherever it is used.
    args = tuple(x * 1.0 if type(x) is float else x for x in args)
    kwargs = {name: x * 1.0 if type(x) is float else x for name, x in kwargs.items()}
    return _record(fn, args, kwargs, with_twins=False)


def _record(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], with_twins: bool
) -> tuple[Any, Exception | None, Callable[[], Recording]]:
    history, result, error = History(bounded=False), None, None
    names, given = argument_names(fn, args, kwargs), jax.tree.leaves((args, kwargs))
    jitted = isinstance(fn, _JITTED)
    with recording(history, 1, private=True) as session, contextlib.ExitStack() as afterwards:
        crossings = Crossings(session)
        follower = Follower(session, crossings)
        afterwards.callback(follower.close)
        if with_twins:
            twins = Twins(session, follower, jitted)
            afterwards.callback(twins.restore)
            afterwards.enter_context(patches.converted_operands.applied(for_jax))
            args, kwargs = twins.of((args, kwargs))
        with jaxprs.eagerly():
            named = zip(names, map(for_jax, jax.tree.leaves((args, kwargs))))
            arguments = [(name, x, history.box(snapshot(x))) for name, x in named if _is_array(x)]
        ON_READ.append(crossings.read)
        afterwards.callback(ON_READ.remove, crossings.read)
        try:
            result = fn(*args, **kwargs)
        except Exception as raised:
            error = raised
        numbers = jax.tree.map(lambda x: x if _is_array(x := for_jax(x)) else None, result)
        leaves, structure = jax.tree.flatten(numbers)
    try:
        values = list(map(force, leaves))
    except RuntimeError as raised:
        error, values = raised, [Missing(str(raised))] * len(leaves)
    on_host = [name for name, x in zip(names, given) if isinstance(x, np.ndarray) and _is_array(x)]
    # Only a float that was made for this call is not also another argument, or a literal.
    made = [x for _, x, _ in arguments] if with_twins else [*args, *kwargs.values()]
    reused = set(map(id, given)) if with_twins else ()
    known = [x for x in made if isinstance(x, float) and id(x) not in reused]

    def finish() -> Recording:
        assembly = Assembly()
        for name, x, box in arguments:
            assembly.argument(name, x, unbox(box))
        segments = list(history.segments)
        assembly.add([Step(0, 0, session.recorded, False, None, segments)])
        recorder = assembly.recorder
        tensors = [
            assembly.find(x) or recorder.constant(force(x), jaxprs.typeof(x), Origin())
            for x in leaves
        ]
        graph = recorder.finish(tensors, structure)
        crossings.mark(graph, assembly, segments, known, jitted)
        followed = set(map(id, known))
        for tensor, (_, x, _) in zip(graph.inputs, arguments):
            if isinstance(x, float | np.ndarray) and id(x) not in followed:
                set_fields(tensor, traced_until=tensor)
        if with_twins and on_host and error is None:
            unread = (
                name
                for tensor, (name, _, _) in zip(graph.inputs, arguments)
                if name in on_host and not graph.readers.get(tensor) and tensor not in tensors
            )
            from_numpy = session.uploads or any(isinstance(x, np.ndarray) for x in leaves)
            _warn_of_gap(follower.missed, next(unread, None) if from_numpy else None)
        return Recording(graph, tuple(values), None, error)

    weakref.finalize(finish, history.release)
    if error is None:
        result = jax.tree.map(
            lambda x: force(x) if is_lazy(x) and x._segment.session is session else plain(x), result
        )
    return result, error, finish


def _warn_of_gap(missed: str | None, unread: str | None) -> None:
    if missed or unread:
        warnings.warn(
            "Part of what the function computes from its NumPy arguments could not be recorded, "
            f"starting with {missed or f'its use of {unread}'}. Its results are right, but the "
            "graph has gaps. To close them, give it JAX arrays and use `jax.numpy`.",
            RuntimeWarning,
            stacklevel=5,
        )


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
