"""The public faces of debugging: `Debugger`, `debug`, `why`, `diff`, `watch` and `load`.

`_base` holds the run that a debugger is on, and `_generator` advances a loop for it. Everything
that answers a question takes that base class: `_why` and `_diagnosis`, `_difference`, `_saved`, the
`_commands` and the `_widget`, whose output points at tensors through `_links`. `_debugger` joins
them into `Debugger`. On top, `_debug`, `_asking`, `_diff` and `_watch` are the functions that make
one.
"""

from ._asking import why
from ._check import check
from ._commands import COMMANDS, is_command, split
from ._debug import debug, load
from ._debugger import Debugger
from ._diagnosis import Diagnosis
from ._diff import diff
from ._difference import Difference
from ._ending import Ending
from ._report import CheckFinding, Report
from ._runs import History, history
from ._saved import save_graph
from ._series import Series
from ._watch import Alarm, watch
