"""The widget of a `History`: its curves, above a debugger on the step that is clicked."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from ..._display import Document, Plot, to_html, to_svg
from ...viz.widgets import Handler, Reply, Widget
from .._base import BaseDebugger, Start
from ._requests import DebuggerBackend, page_for
from ._time_axis import drawing, plots_in

Show = Callable[[range | None], Document]  # Given the steps in view.


def run_widget(show: Show, open_step: Callable[[int], BaseDebugger]) -> Widget:
    return page_for(RunBackend(show, open_step))


class RunBackend:
    """It opens no step, and so replays nothing, until the page asks for one."""

    def __init__(self, show: Show, open_step: Callable[[int], BaseDebugger]) -> None:
        self._show, self._open_step = show, open_step
        self._debugger: DebuggerBackend | None = None

    def fork(self) -> RunBackend:
        return RunBackend(self._show, self._open_step)

    def handlers(self) -> Mapping[str, Handler]:
        return {
            **(self._debugger.handlers() if self._debugger else {}),
            "preface": Handler(lambda: {"run": True}, "quick"),
            "curves": Handler(self.curves, "quick"),
            "begin": Handler(self.begin, "values"),
        }

    def curves(self, width: int, first: int | None = None, last: int | None = None) -> Reply:
        document = self._show(None if first is None or last is None else range(first, last + 1))
        rest = [block for block in document.blocks if not isinstance(block, Plot)]
        return {
            "title": document.title,
            "svg": drawing(plots_in(document), width),
            "html": to_html(dataclasses.replace(document, title="", blocks=rest)),
        }

    def begin(self, step: int) -> bool:
        self._debugger = DebuggerBackend(self._open_step(step), Start(), None)
        return True

    def static(self) -> dict[str, str]:
        document = self._show(None)
        plots = plots_in(document)
        picture = {"image/svg+xml": to_svg(plots)} if plots else {}
        return {"text/plain": str(document), "text/html": document._repr_html_(), **picture}

    def close(self) -> None:
        """Each view has a debugger of its own, which goes with it."""
