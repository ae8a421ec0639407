"""Lazy mode: recording plain JAX, running it fused, and remembering what ran.

The files here are its vocabulary. An `Op` is one small jaxpr, an `Instruction` applies it to
operands, a `Segment` is the instructions between two cuts, and a `LazyArray` is one slot of a
segment. `_record` writes segments, `_compile` runs them, `_log` remembers them, `_runs` finds the
steps among them, and `_recall` turns those into graphs. `_call` records one call for the debugger.
`_advice` finds where users' own `jit` recompiles, or is lacking.
`_state` holds all that lasts for the process, and `_mode` switches it on.
"""

from .._source import set_lazy_mode_folder
from ._array import (
    has_history,
    is_lazy,
    launch,
    launch_overdue,
    materialize,
    raise_failure,
    when_launched,
)
from ._call import as_given, dispatched_call, record, record_later
from ._compile import RecompileWarning
from ._copies import Copies, whole
from ._devices import devices, find_device
from ._metrics import Metrics
from ._mode import barrier, cut, is_active, lazy, lazy_cell, metrics, reset, stack, wait_for_pending
from ._recall import (
    Finished,
    Latest,
    RunSteps,
    StepFollower,
    StepPart,
    StepReader,
    are_of_several_steps,
    earliest,
    graph_of,
    recall,
    step_after,
    steps_of,
)
from ._record import copy_arrays

set_lazy_mode_folder(__path__[0])
