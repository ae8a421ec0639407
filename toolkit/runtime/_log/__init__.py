"""The step log: what ran, and enough to run any of it again.

`_log` has one entry for each segment, as `_entries` describes, and groups them in stretches that
each begin with a checkpoint. Fed arrays and checkpoints lie in `_store`, which moves them from the
device to the host, as `_bytes`, and on to `_disk`. `_scalars` keeps each entry's single numbers.
`_births` says how a fed array came about. `_trim` holds all that to the budgets, and
`_replayer` computes any result again.
"""

from ._births import Birth, birth_of, thread_of
from ._entries import FED, Back, Code, Entry, Input, Wiring
from ._log import Log
from ._replayer import UNNEEDED, Replayer
from ._store import DEFAULT_BUDGET, LARGER_BUDGET, LET_GO, Budgets, Kept, NumpyKind
from ._trim import trim
