"""`BaseDebugger`: the part of a debugger that its commands and its widget build on."""

from __future__ import annotations

import abc
import dataclasses
import os
from typing import Any, NamedTuple

from .. import runtime
from .._compat import Value
from .._display import Document
from .._progress import shown
from .._source import warn_at_caller
from .._values import has_inf_or_nan
from ..errors import ArgumentTypeError, UsageError
from ..graph import Change, Graph, Missing, Sources, Tensor
from ..profile import Profile
from ..replay import Filter, Iteration, Memory, Recording, Replay, choose, value_at
from ._generator import Stepper
from ._series import Across

_CLOSED = Missing("this debugger was closed. Open another with `debug`.")


class _OpenRun(NamedTuple):
    recording: Recording
    replay: Replay
    sources: Sources


class Start(NamedTuple):
    """Where a widget opens. For a diagnosis, all but `name` hold only at its `step`."""

    name: str | None = None
    iteration: list[int] | None = None
    shard: list[int] | None = None
    element: list[int] | None = None
    step: int | None = None

    def place(self) -> dict[str, list[int] | None]:
        return {"iteration": self.iteration, "shard": self.shard, "element": self.element}


class BaseDebugger(abc.ABC):
    """The run that a debugger is on, and its values. Commands, `why` and the widget work on this.

    `Debugger` is its only subclass. It fills in the abstract methods, which need those parts.
    """

    def __init__(self, run: Recording | Stepper, *, sources: Sources | None = None) -> None:
        self.stepper = run if isinstance(run, Stepper) else None
        self.filters: dict[str, Filter] = {"has_inf_or_nan": has_inf_or_nan}
        self._memory = Memory()
        self._open: _OpenRun | None = None
        self._across: Across | None = None
        if not isinstance(run, Stepper):
            self.open(run, sources)

    def open(self, recording: Recording, sources: Sources | None = None) -> None:
        """Move to another run."""
        if self._open and recording is self._open.recording:
            return
        graph = recording.graph
        self._memory.clear()
        replay = Replay(graph.body, graph.arguments or (), self._memory, recording.results)
        self._open = _OpenRun(recording, replay, sources or Sources(graph))

    @property
    def _run(self) -> _OpenRun:
        if self._open is None and self.stepper:  # Nobody has typed `run` yet.
            self.command("run")
        assert self._open
        return self._open

    @property
    def recording(self) -> Recording:
        return self._run.recording

    @property
    def replay(self) -> Replay:
        return self._run.replay

    @property
    def sources(self) -> Sources:
        return self._run.sources

    @property
    def graph(self) -> Graph:
        return self.recording.graph

    @property
    def across(self) -> Across | None:
        """The series of its run, if it is on a step of one that lazy mode logged."""
        if not isinstance(timeline := self.recording.timeline, runtime.RunSteps):
            return None
        if self._across is None or self._across.timeline.run is not timeline.run:
            self._across = Across(timeline)
        return self._across

    @across.setter
    def across(self, across: Across | None) -> None:
        self._across = across

    @property
    def budget(self) -> int:
        """The bytes that recomputed values may take. Set it to trade memory for time."""
        return self._memory.budget

    @budget.setter
    def budget(self, nbytes: int) -> None:
        if not isinstance(nbytes, int | float) or not 0 <= nbytes < float("inf"):
            raise UsageError(f"A budget is a number of bytes, 0 or more, not {nbytes!r:.80}.")
        self._memory.budget = int(nbytes)
        self.release()

    def value(
        self, name: str | Tensor, iteration: Iteration = None, shard: Iteration = None
    ) -> Value:
        """Any tensor, as an array. A name that holds a pytree gives that.

        Inside a loop, `iteration` counts from 0, as in the forward pass. Nested loops take a tuple,
        outermost first. Inside a `shard_map`, `shard` counts from 0. Each loop or `shard_map`
        that is given no number adds a leading axis.
        """
        tensor = name if isinstance(name, Tensor) else self.graph.find(name)
        if not isinstance(tensor, Tensor):
            return self.graph.unflatten(tensor, lambda t: self.value(t.name, iteration, shard))
        with shown():
            value = value_at(self.replay, tensor, choose(tensor, iteration, shard))
        if isinstance(name, str) and (how := self.replay.departures.get(tensor)):
            message = f"The replay does not reproduce the recorded {tensor.name}: {how}."
            warn_at_caller(message, RuntimeWarning)
        elif isinstance(name, str):
            self.warn_of_doubt()
        return value

    def warn_of_doubt(self) -> None:
        if doubt := self.recording.doubt:
            warn_at_caller(f"This step is in doubt: {doubt}.", RuntimeWarning)

    def add_tensor_filter(self, name: str, predicate: Filter) -> None:
        """Make `predicate(tensor, value) -> bool` a filter for `lt -f` and `run -f`."""
        if not isinstance(name, str) or not callable(predicate):
            raise ArgumentTypeError("A filter is a name, and then a function of (tensor, value).")
        if not name:
            raise UsageError("A filter's name cannot be empty.")
        self.filters[name] = predicate

    def profile(self, parameters: str | None = None) -> Profile:
        """The graph's profile, with the iterations and branches that this run took."""
        return Profile(self.graph, None, parameters, self.replay)

    def release(self) -> None:
        """Forget every recomputed value. The debugger stays usable."""
        if self._open:
            self._open.replay.release()

    def close(self) -> None:
        """Let go of every tensor, the run's inputs too. Only the graph's structure stays."""
        graph = self.graph if self._open else runtime.record(lambda: None)[1].graph
        graph = dataclasses.replace(graph, arguments=(_CLOSED,) * len(graph.inputs))
        closed = Recording(graph, (_CLOSED,) * len(graph.outputs))
        self.stepper, sources = None, self.sources if self._open else None
        self._across = None
        self.open(closed, sources)

    def __repr__(self) -> str:
        return f"<Debugger on {self.graph!r}>" if self._open else "<Debugger before its first step>"

    @abc.abstractmethod
    def command(self, line: str) -> Document: ...

    @abc.abstractmethod
    def edit(self, name: str | Tensor, change: Change) -> BaseDebugger: ...

    @abc.abstractmethod
    def complete(self, line: str) -> list[str]: ...

    @abc.abstractmethod
    def save(self, path: str | os.PathLike[str]) -> None: ...

    @abc.abstractmethod
    def widget_at(self, start: Start, preface: Document | None = None) -> Any: ...
