"""The debugger's widget. Only `_session` imports anywidget, and nothing imports that early."""

from ._requests import widget
