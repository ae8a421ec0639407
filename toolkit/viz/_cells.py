"""Which cell made each open widget, so that running or deleting that cell closes it."""

from __future__ import annotations

import sys
from typing import Any, Protocol

_NO_CELL = "shown with no kernel"


class Closable(Protocol):
    def close(self) -> None: ...


_open: dict[Closable, str | None] = {}


def close_widgets() -> None:
    """Close every graph viewer and debugger widget, and free the tensors that they hold."""
    for widget in list(_open):
        widget.close()


def adopt(widget: Closable) -> None:
    """Note that the running cell made this widget."""
    if (shell := _shell()) and _close_replaced not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _close_replaced)
    _open[widget] = _cell_of(_request())


def shown(widget: Closable) -> None:
    """With no kernel there is no page, so only the widget that was shown last is kept."""
    if not _request():
        _close({_NO_CELL}, but=widget)
        _open[widget] = _NO_CELL


def forget(widget: Closable) -> None:
    _open.pop(widget, None)
    if not _open and (shell := _shell()):
        # A new list, since IPython 7 may be going through the old one.
        hooks = shell.events.callbacks["pre_run_cell"]
        shell.events.callbacks["pre_run_cell"] = [h for h in hooks if h is not _close_replaced]


def in_jupyterlab() -> bool:
    return "deletedCells" in _request().get("metadata", {})


def _close_replaced(_info: object = None) -> None:
    request = _request()
    _close({_cell_of(request), *request.get("metadata", {}).get("deletedCells", ())})


def _close(cells: set[str | None], but: Closable | None = None) -> None:
    for widget, cell in list(_open.items()):
        if cell and cell in cells and widget is not but:
            widget.close()


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _request() -> dict[str, Any]:
    """The message that the kernel is answering."""
    return getattr(_shell(), "parent_header", None) or {}


def _cell_of(request: dict[str, Any]) -> str | None:
    """The cell's id or, from a front end that sends none, its code."""
    metadata = request.get("metadata", {})
    known = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return known or request.get("content", {}).get("code")
