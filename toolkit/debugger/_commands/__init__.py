"""The debugger's commands. Importing a file registers those in it."""

from . import _grad, _graph, _help, _info, _list, _list_profile, _print, _run, _source, _trees, _why
from ._line import complete, run_line
from ._print import _find
from ._registry import COMMANDS, find_command, is_command
from ._syntax import index, split
