"""From a typed line to a call of a command.

`_syntax` splits a line into words, and reads numbers, patterns, slices and ranges. `_registry` has
the table of commands, each of which matches words to its arguments and options. `_line` runs a
whole line with those two, saves its output for `> FILE`, and completes a part of a line.
"""

from ._line import SavedNote, complete, redirection, run_line, writing
from ._registry import COMMANDS, Argument, Option, command, find_command, is_command, suggestion
from ._syntax import (
    Index,
    Pattern,
    count,
    integer,
    integers,
    name_and_slice,
    pattern,
    ranges,
    read_index,
    split,
)
