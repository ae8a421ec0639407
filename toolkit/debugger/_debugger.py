"""`Debugger`, which joins a run to its commands, its widget, `why` and `save`."""

from __future__ import annotations

import os
from typing import Any

from .._compat import Value, jaxprs
from .._display import Document
from .._progress import shown
from ..analysis import gradients, original
from ..graph import Change, Patterns, Tensor, find_all
from ..replay import Iteration, choose, collect_together, edited_run, was_run
from . import _commands
from ._base import BaseDebugger, Start
from ._diagnosis import Diagnosis
from ._links import as_numbers, exact
from ._report import Ignored, Report, check_run
from ._saved import save
from ._why import why_run


class Debugger(BaseDebugger):
    """One run of a graph, open for questions. `debug` makes one."""

    @shown()
    def values(self, pattern: Patterns) -> dict[str, Value]:
        """The value of every tensor that a regular expression finds, or any in a list of them.

        It must match a whole name, a scope or the tail of a name, as in `summaries`. Tensors in a
        branch that was never taken are left out.
        """
        found = find_all(self.graph, pattern)
        self.warn_of_doubt()
        ran = {name: tensor for name, tensor in found.items() if was_run(self.replay, tensor)}
        collect_together(self.replay, ran.values())
        return {name: self.value(tensor) for name, tensor in (ran or found).items()}

    @shown()
    def gradient(
        self, name: str | Tensor, of: str | Tensor | None = None, iteration: Iteration = None
    ) -> Value:
        """The gradient with respect to any tensor, in the shape that `value` gives.

        It is of what the step differentiated, else of its scalar result, or of the sum of `of`,
        which may be a slice such as `"logits[0, -1]"`.
        """
        tensor = original(name if isinstance(name, Tensor) else self.graph.tensor(name))
        loss, choice = _commands.find_loss(self.graph, of, tensor), choose(tensor, iteration)
        self.warn_of_doubt()
        return gradients(self.graph, self.replay, [tensor], loss.tensor, choice, loss.part)[0]

    @shown()
    def edit(self, name: str | Tensor, change: Change) -> Debugger:
        """A new debugger, on this run as it would have gone with one tensor changed.

        `change` is an array, a number, or a JAX function of the old value. A function with a
        parameter `iteration` also gets that of the innermost loop. Nothing is computed until it is
        asked for, and this debugger stays as it is.
        """
        other = Debugger(
            edited_run(self.recording, self.replay, name, change), sources=self.sources
        )
        other.filters, other.budget = dict(self.filters), self.budget
        return other

    @shown()
    def why(self) -> Diagnosis | None:
        """Where the NaN or inf in this run's results came from, or None when they are finite."""
        return why_run(self)

    def check(self, ignore: Ignored = ()) -> Report:
        """The faults in this run that raise nothing. `ignore` takes rules and tensors' names."""
        return check_run(self, ignore)

    def command(self, line: str) -> Document:
        """The output of a command such as `li -r x:1`. `help` lists them."""
        with jaxprs.eagerly(), shown():
            return _commands.run_line(self, line)

    def complete(self, line: str) -> list[str]:
        """The words that could replace the last word of a command that is being typed."""
        return _commands.complete(self, line)

    @shown()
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
