"""What the debugger's widget builds on. It is apart from `viz` because it imports anywidget."""

from ._viewer import SCRIPTS, Viewer
from ._widget import STATIC_NOTE, Handler, Widget

__all__ = ["SCRIPTS", "STATIC_NOTE", "Handler", "Viewer", "Widget"]
