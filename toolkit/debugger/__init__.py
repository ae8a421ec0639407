"""The debugger."""

from ._debugger import Debugger, debug
