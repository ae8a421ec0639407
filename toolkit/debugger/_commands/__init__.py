"""The debugger's commands. Importing a file registers those in it.

A command is a function from a `BaseDebugger` and its options to a `Document`. It neither prints nor
writes markup, so the terminal, the magics and the widget all share it. `_parsing` turns a line into
a call. `_arrays` has those on values, `_shared` what several commands need, and each other file has
one command, or a few that belong together.
"""

from . import _check, _graph, _help, _info, _list, _list_profile, _run, _source, _step, _trees, _why
from ._arrays import find_loss
from ._parsing import (
    COMMANDS,
    Index,
    SavedNote,
    complete,
    find_command,
    is_command,
    read_index,
    redirection,
    run_line,
    split,
)
from ._shared import find_sliced
