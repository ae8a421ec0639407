"""Any tensor of a recorded run, computed again when it is asked for.

`_recording` has what is kept of one step, and the timeline of a loop's steps. A `Replay` holds one
run of one body. It computes only what a tensor needs, node by node, and never repeats an effect.
`_schedule` and `_memory` keep it within a budget, `_settings` and `_launch` run each node on its
devices and shards, and `_ahead` compiles many nodes at once. Entering a call, a branch, an
iteration or a shard gives another `Replay`: `_checkpoints` reaches an iteration quickly, and
`_position` finds the runs of a tensor at any depth. `_filter` tests many tensors in one pass, and
`_finite` makes that cheap for NaN and inf. `_fetch` instead compiles one program for chosen
tensors, to run after every step. `_edited` gives the recording of a run with one tensor changed.
"""

from ._ahead import compile_ahead
from ._edited import edited_run
from ._fetch import Fetcher
from ._filter import Filter, Findings, passing
from ._launch import jit_as_written
from ._memory import DEFAULT_BUDGET, Memory
from ._position import (
    Choice,
    Iteration,
    StackError,
    choose,
    collect_together,
    count_runs,
    loops_around,
    renumber,
    repeats,
    runs,
    value_at,
    was_run,
)
from ._recording import Recording, Timeline, Versions, first_bad_step, listed, ranges_of
from ._replay import Replay, available
from ._settings import RunSettings, replaying
