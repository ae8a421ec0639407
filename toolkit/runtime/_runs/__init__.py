"""Runs and steps, read from the flow of data in the step log when someone asks for them.

`_events` sees each instruction as a possible update of a state, and `_flow` finds the earlier
update that it depends on. `_chains` follows those links to a whole `LoggedRun`, and `_boundaries`
places the start of each step, at a turn of one of the `_loops`. Where recurrences nest, `_find`
chooses among them. `_places` finds the same tensor in another step. Nothing here depends on where
segments were cut.
"""

from ._events import Rank, heavy_positions
from ._find import Located, Runs
from ._flow import DataFlow
from ._loops import around, outermost, turn
from ._places import Place, extent
from ._run import LoggedRun
