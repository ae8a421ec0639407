"""The debugger's commands. Importing a file registers those in it."""

from . import (
    _grad,
    _graph,
    _help,
    _info,
    _profile,
    _run,
    _source,
    _tensors,
    _trees,
    _values,
    _why,
)
from ._line import complete, run_line
from ._links import counted, exact, node_link, source_link, tensor_link
from ._registry import COMMANDS, Argument, Flag, command, is_command
