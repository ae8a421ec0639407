"""replay"""

from ._fetch import Fetcher
from ._filter import Filter, Findings, passing
from ._memory import Memory
from ._position import (
    Choice,
    Iteration,
    StackError,
    choose,
    count_runs,
    enclosing,
    loops_around,
    renumber,
    repeats,
    runs,
    value_at,
)
from ._programs import run_step, run_steps
from ._recording import Recording, RunningLoop, Timeline, Version, first_bad_step
from ._replay import Replay, available
from ._settings import replaying
