"""The debugger."""

from ._blame import Diagnosis, why
from ._commands import COMMANDS, is_command
from ._debugger import Debugger, debug
from ._diff._diff import diff
from ._diff._difference import Difference
from ._saved import load
from ._watch._watch import Alarm, watch
