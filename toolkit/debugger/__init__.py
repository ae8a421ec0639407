"""The debugger."""

from ._commands import COMMANDS, is_command, split
from ._debugger import Debugger, debug
from ._diagnosis import Diagnosis
from ._diff import diff
from ._difference import Difference
from ._saved import load, save_graph
from ._watch import Alarm, watch
from ._why import why
