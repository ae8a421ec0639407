"""`Debugger` and `debug`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import runtime
from .._compat import jaxprs
from .._display import Document
from ..graph import Graph, Tensor
from . import _commands
from ._health import has_inf_or_nan
from ._locate import Iteration, value_at
from ._replay import Replay
from ._sources import Sources

Filter = Callable[[Tensor, Any], Any]


class Debugger:
    """One run of a graph, open for questions."""

    def __init__(self, recording: runtime.Recording, *, sources: Sources | None = None) -> None:
        self.recording = recording
        self.replay = Replay(recording.graph.body, recording.graph.arguments or ())
        self.sources = sources or Sources(recording.graph)
        self.filters: dict[str, Filter] = {"has_inf_or_nan": has_inf_or_nan}

    @property
    def graph(self) -> Graph:
        return self.recording.graph

    def value(self, name: str | Tensor, iteration: Iteration = None) -> Any:
        """Any tensor, as an array.

        Inside a loop, `iteration` counts from 0, and nested loops take a tuple, outermost first.
        Without one, the values of all iterations are stacked.
        """
        tensor = name if isinstance(name, Tensor) else self.graph.tensor(name)
        return value_at(self.replay, tensor, iteration)

    def command(self, line: str) -> Document:
        """The output of a command such as `li -r x:1`. `help` lists them."""
        with jaxprs.eagerly():
            return _commands.run_line(self, line)

    def complete(self, line: str) -> list[str]:
        """The words that could replace the last word of a command that is being typed."""
        return _commands.complete(self, line)

    def add_tensor_filter(self, name: str, predicate: Filter) -> None:
        """Make `predicate(tensor, value)` a filter for `lt -f` and `run -f`."""
        self.filters[name] = predicate

    def release(self) -> None:
        """Forget every recomputed value. The debugger stays usable."""
        self.replay = Replay(self.graph.body, self.graph.arguments or ())


def debug(target: Any, /, *args: Any, **kwargs: Any) -> Debugger:
    return Debugger(runtime.record(target, *args, **kwargs)[1])
