"""`History`: a whole run, after the fact."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ... import runtime, summary
from ..._compat import PyTree, Value, jaxprs
from ..._display import Document, Link, Mark, Plot, Row, Text, counted
from ..._progress import shown
from ..._source import warn_at_caller
from ...replay import listed
from .._debugger import Debugger
from .._diagnosis import Diagnosis
from .._finite import spikes_of_run, why_step
from .._series import Across, Series, Steps, marks_of, reduction
from ._first_bad import why_history

_MOST_PLOTS, _MOST_MARKS = 6, 8


class History:
    """The steps of one run. `history` makes one, of the steps that it had taken by then."""

    def __init__(self, timeline: runtime.RunSteps) -> None:
        self.timeline = timeline

    def __len__(self) -> int:
        return len(self.timeline)

    @property
    def steps(self) -> list[int]:
        """The steps that can be opened. That is all of them, unless the budgets ran out."""
        return self.timeline.steps()

    def __getitem__(self, step: int) -> Debugger:
        """A debugger on one whole step. A negative number counts from the end."""
        with shown():
            debugger = Debugger(self.timeline.recording(step))
        debugger.across = self.across
        return debugger

    def __iter__(self) -> Iterator[Debugger]:
        return map(self.__getitem__, self.steps)

    @functools.cached_property
    def across(self) -> Across:
        return Across(self.timeline)

    @property
    def curves(self) -> dict[str, Series]:
        """The numbers that the steps gave, such as the loss, by name. They take no replay."""
        with shown():
            return {name: curve.series for name, curve in self.across.curves.items()}

    def series(
        self,
        name: str | re.Pattern[str] | Sequence[str | re.Pattern[str]],
        reduce: Callable[[Value], Value] | str | None = None,
        steps: Steps = None,
    ) -> Series:
        """Any tensor across the run, or `gradients/NAME`. Several are read in one pass.

        `name` may be a pattern, a tree or a list. `reduce` is a JAX function of one value, such as
        `jnp.max`, and runs on the device. `steps` is a range, a slice or a list. A tensor in a
        `scan` gets an axis for its iterations.
        """
        with jaxprs.eagerly(), shown():
            series = self.across.named(name, reduction(reduce), steps)
        if series.doubt:
            warn_at_caller(f"This series is in doubt: {series.doubt}.", RuntimeWarning)
        return series

    def why(self, step: int | None = None) -> Diagnosis | None:
        """The diagnosis of the first NaN or else of the first spike or divergence, if there is one.

        With `step`, it is of what is unusual there. When the whole loop is one `scan`, its
        iterations are the steps.
        """
        with shown():
            if step is None:
                return why_history(self.timeline)
            return why_step(self.timeline, step, Debugger)

    def spikes(self) -> list[tuple[int, str]]:
        """The step of each of its first few spikes, with a description. It takes no long replay."""
        with shown():
            return spikes_of_run(self.timeline)

    def to_tensorboard(
        self,
        logdir: str | os.PathLike[str] | summary.SummaryWriter,
        tensors: str | re.Pattern[str] | None = None,
        every: int = 1,
    ) -> None:
        """Write what `summaries` would have written, had it been on."""
        with shown():
            summary.Summaries(logdir, tensors, every).write_run(self.timeline)

    def document(self, span: range | None = None) -> Document:
        """Its curves over some steps or all, with their spikes and NaNs."""
        with shown():
            curves, let_go = self.across.curves, self.across.let_go()
        plots, axis = list[Plot](), "step" if len(self) > 1 else "iteration"
        span = span or range(len(self) * (axis == "step"))
        for name, curve in list(curves.items())[:_MOST_PLOTS]:
            marks, lines = marks_of(curve.spikes), curve.series.drawn().curves
            plots.append(Plot(name, lines, marks, let_go, span, axis, 70 if plots else 140))
        rows = [row for plot in plots[:1] if axis == "step" for row in _events(plot)]
        notes = [f"Steps {listed(let_go)} were let go, and cannot be opened."] * bool(let_go)
        if others := list(curves)[_MOST_PLOTS:]:
            notes.append(f"`.curves` also has {', '.join(others)}.")
        if not curves:
            notes.append(
                "No number came out of its steps. `.series(NAME)` computes any tensor again."
            )
        rows += [Row(Text(note, "dim")) for note in notes]
        return Document(f"History of {counted(len(self), 'step')}", [*plots, *rows])

    def widget(self) -> Any:
        """What a notebook shows for a history: its curves, in which a click opens that step."""
        from .._widget import run_widget  # It imports anywidget, which is slow.

        return run_widget(self.document, self.__getitem__)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return self.widget()._repr_mimebundle_()

    def __str__(self) -> str:
        return str(self.document())

    def __repr__(self) -> str:
        ranges = self.timeline.ranges()
        kept = "" if ranges == [range(len(self))] else f", of which {listed(ranges)} are kept"
        return f"<History of {counted(len(self), 'step')}{kept}>"


def _events(plot: Plot) -> Iterator[Row]:
    """The spikes in view and the first NaN, with links."""
    (curve,) = plot.curves
    bad = [Mark(int(step), "NaN or inf") for step in curve.steps[~np.isfinite(curve.values)][:1]]
    marks = [mark for mark in plot.marks if mark.step in plot.shown][:_MOST_MARKS]
    for step, label in sorted([*marks, *bad]):
        why = Link("Why?", ("why", "--step", str(step)))
        yield Row(Link(f"Step {step:,}", ("step", str(step))), f": {plot.title}, {label}.  ", why)


def history(arrays: PyTree) -> History:
    """The run that computed some lazy arrays, such as a loss or the weights."""
    with shown():
        return History(runtime.steps_of(arrays))
