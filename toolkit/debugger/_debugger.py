"""`Debugger` and `debug`."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from .. import runtime
from .._compat import jaxprs
from .._display import Document
from .._values import has_inf_or_nan, snapshot
from ..analysis import gradients, loss_for, original
from ..errors import ArgumentTypeError, UsageError
from ..graph import Graph, Missing, Sources, Tensor, flatten_arguments, without_callback_results
from ..profile import Profile
from ..replay import Filter, Iteration, Memory, Recording, Replay, choose, value_at
from . import _commands
from ._diagnosis import Diagnosis
from ._generator import Stepper
from ._why import why_run

_CLOSED = Missing("this debugger was closed. Open another with `debug`.")


class _Run(NamedTuple):
    recording: Recording
    replay: Replay
    sources: Sources


class Debugger:
    """One run of a graph, open for questions. `debug` makes one."""

    def __init__(self, run: Recording | Stepper, *, sources: Sources | None = None) -> None:
        self.stepper = run if isinstance(run, Stepper) else None
        self.filters: dict[str, Filter] = {"has_inf_or_nan": has_inf_or_nan}
        self._memory = Memory()
        self._open: _Run | None = None
        if not isinstance(run, Stepper):
            self.open(run, sources)

    def open(self, recording: Recording, sources: Sources | None = None) -> None:
        """Turn to another run."""
        if self._open and recording is self._open.recording:
            return
        graph = recording.graph
        self._memory.clear()
        replay = Replay(graph.body, graph.arguments or (), self._memory, recording.results)
        self._open = _Run(recording, replay, sources or Sources(graph))

    @property
    def _run(self) -> _Run:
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
    ) -> Any:
        """Any tensor, as an array.

        Inside a loop, `iteration` counts from 0, as in the forward pass. Nested loops take a tuple,
        outermost first. Inside a `shard_map`, `shard` counts from 0. Each loop or `shard_map`
        that is given no number adds a leading axis.
        """
        tensor = name if isinstance(name, Tensor) else self.graph.tensor(name)
        value = value_at(self.replay, tensor, choose(tensor, iteration, shard))
        if isinstance(name, str) and (how := self.replay.departures.get(tensor)):
            message = f"The replay does not reproduce the recorded {tensor.name}: {how}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return value

    def gradient(
        self, name: str | Tensor, of: str | Tensor | None = None, iteration: Iteration = None
    ) -> Any:
        """The gradient with respect to any tensor, in the shape that `value` gives.

        It is of what the step differentiated, else of its scalar result, or of the sum of `of`.
        """
        tensor = original(name if isinstance(name, Tensor) else self.graph.tensor(name))
        if not isinstance(of, Tensor):
            of = loss_for(self.graph, tensor) if of is None else self.graph.tensor(of)
        return gradients(self.graph, self.replay, [tensor], of, choose(tensor, iteration))[0]

    def why(self) -> Diagnosis | None:
        """Where the NaN or inf in this run's results came from, or None when they are finite."""
        return why_run(self)

    def command(self, line: str) -> Document:
        """The output of a command such as `li -r x:1`. `help` lists them."""
        with jaxprs.eagerly():
            return _commands.run_line(self, line)

    def complete(self, line: str) -> list[str]:
        """The words that could replace the last word of a command that is being typed."""
        return _commands.complete(self, line)

    def add_tensor_filter(self, name: str, predicate: Filter) -> None:
        """Make `predicate(tensor, value) -> bool` a filter for `lt -f` and `run -f`."""
        if not isinstance(name, str) or not callable(predicate):
            raise ArgumentTypeError("A filter is a name, and then a function of (tensor, value).")
        if not name:
            raise UsageError("A filter's name cannot be empty.")
        self.filters[name] = predicate

    def widget(self, select: str | Tensor | None = None, iteration: Iteration = None) -> Any:
        """The widget, which is what a notebook shows for a debugger, open at a tensor."""
        from ._widget import Start, widget

        return widget(self, Start.at(self, select, iteration))

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return self.widget()._repr_mimebundle_()

    def profile(self, parameters: str | None = None) -> Profile:
        """The graph's profile, with the trips and branches that this run took."""
        return Profile(self.graph, None, parameters, self.replay)

    def save(self, path: Any) -> None:
        """Write this run to one file, which `toolkit.load` opens without the model's code."""
        from ._saved import save

        save(self, path)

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
        self.open(closed, sources)

    def __repr__(self) -> str:
        return f"<Debugger on {self.graph!r}>" if self._open else "<Debugger before its first step>"


def debug(target: Any, /, *args: Any, **kwargs: Any) -> Debugger:
    """A `Debugger` on one call, on the history of lazy arrays, or on a loop.

    - `debug(fn, *args, **kwargs)` runs `fn`, a function or a `Graph`, once, with its effects.
    - `debug(lazy_arrays, step=None)` opens their history, or an earlier step that is still kept.
    - `debug(generator)` opens a loop that yields once a step. The `run` command advances it.
    """
    if inspect.isgeneratorfunction(target):
        return Debugger(Stepper(target(*args, **kwargs)))
    if isinstance(target, Graph):
        return Debugger(_run_graph(target, args, kwargs))
    if callable(target) and (args or set(kwargs) - {"step"} or not _holds_lazy_arrays(target)):
        recording = runtime.record(target, *args, **kwargs)[1]
        if (error := recording.error) is not None:
            error.__dict__["debugger"] = Debugger(recording)
            error.add_note("This error's `.debugger` is open on what ran before it was raised.")
            raise error
        return Debugger(recording)
    if args or set(kwargs) - (set() if isinstance(target, Iterator) else {"step"}):
        raise ArgumentTypeError(
            f"`debug` got arguments for a {type(target).__name__}, which is not a function. Write "
            "debug(fn, *args), debug(lazy_arrays, step=None) or debug(generator)."
        )
    if isinstance(target, Iterator):
        return Debugger(Stepper(target))
    return Debugger(runtime.recall(target, **kwargs))


def _holds_lazy_arrays(tree: Any) -> bool:
    """A model can be both a function and a tree of arrays."""
    return any(map(runtime.is_lazy, jax.tree.leaves(tree)))


def _run_graph(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    """A graph keeps its own names. Given no arguments, it is opened and not run."""
    if not args and not kwargs and (graph.inputs or graph.arguments is not None):
        unknown = Missing("this graph holds no values. Give it inputs, with debug(graph, *args).")
        graph = dataclasses.replace(
            graph, arguments=graph.arguments or (unknown,) * len(graph.inputs)
        )
        return Recording(graph, (unknown,) * len(graph.outputs))
    if any(jax.export.is_symbolic_dim(size) for tensor in graph.inputs for size in tensor.shape):
        raise UsageError(
            "This graph has symbolic sizes, and a debugger's tensors have fixed ones. "
            "Give `debug` the function itself, with these arguments."
        )
    with jaxprs.eagerly():
        leaves = flatten_arguments(graph, *runtime.materialize((args, kwargs)))
        arguments = tuple(map(snapshot, leaves))
        results = tuple(graph.compiled(*leaves))
    graph = dataclasses.replace(without_callback_results(graph), arguments=arguments)
    return Recording(graph, results)
