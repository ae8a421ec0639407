"""The debugger."""

from ._commands import is_command
from ._debugger import Debugger, debug
from ._saved import load
