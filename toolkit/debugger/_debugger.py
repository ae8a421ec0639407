"""`Debugger`, which joins a run to its commands, its widget, `why` and `save`."""

from __future__ import annotations

import os
from typing import Any

from .._compat import jaxprs
from .._display import Document
from ..graph import Tensor
from ..replay import Iteration, choose
from . import _commands
from ._base import BaseDebugger, Start
from ._diagnosis import Diagnosis
from ._links import as_numbers, exact
from ._report import Ignored, Report, check_run
from ._saved import save
from ._why import why_run


class Debugger(BaseDebugger):
    """One run of a graph, open for questions. `debug` makes one."""

    def why(self) -> Diagnosis | None:
        """Where the NaN or inf in this run's results came from, or None when they are finite."""
        return why_run(self)

    def check(self, ignore: Ignored = ()) -> Report:
        """The faults in this run that raise nothing. `ignore` takes rules and tensors' names."""
        return check_run(self, ignore)

    def command(self, line: str) -> Document:
        """The output of a command such as `li -r x:1`. `help` lists them."""
        with jaxprs.eagerly():
            return _commands.run_line(self, line)

    def complete(self, line: str) -> list[str]:
        """The words that could replace the last word of a command that is being typed."""
        return _commands.complete(self, line)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this run to one file, which `toolkit.load` opens without the model's code."""
        save(self, path)

    def widget(self, select: str | Tensor | None = None, iteration: Iteration = None) -> Any:
        """The widget, which is what a notebook shows for a debugger, open at a tensor."""
        graph, name = self.graph, None  # A generator takes its first step here, in this thread.
        if select is not None:
            tensor = select if isinstance(select, Tensor) else graph.tensor(select)
            choose(tensor, iteration)  # It refuses numbers for loops that the tensor is not in.
            name = exact(tensor)
        return self.widget_at(Start(name, as_numbers(iteration)))

    def widget_at(self, start: Start, preface: Document | None = None) -> Any:
        """With a `preface`, the widget shows that, and opens beneath it when asked to."""
        from ._widget import widget  # It imports anywidget, which is slow.

        return widget(self, start, preface)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return self.widget()._repr_mimebundle_()
