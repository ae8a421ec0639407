"""The debugger."""

from ._commands import COMMANDS, is_command, split
from ._debug import debug, load, why
from ._debugger import Debugger
from ._diagnosis import Diagnosis
from ._diff import diff
from ._difference import Difference
from ._saved import save_graph
from ._watch import Alarm, watch
