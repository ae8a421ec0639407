"""The search behind `why`: from bad elements of a result back to the operation that made them.

`_search` picks the result to start from and the one cause to blame, and goes to an earlier step
when the cause is an input. For each start, `_backtrack` follows a mask of suspect elements through
the nodes, last first, keeping the records of `_trail`. At each operation `_element_rules` says
which elements were read, and `_non_finite` says which of those explain the NaN or infinity.
`_flags` does the same for a flag or a status code. `_through_loops` and `_through_shards` take the
masks through those bodies. `_checks` finds the flag to start from when a check failed, and
`_conditions` the flag that chose a value on purpose. `_compiled_only` takes over when the replay is
finite though the run was not. `_words` explains the cause.
"""

from ._element_rules import element_read
from ._elements import Index
from ._search import Finding, Search
from ._through_shards import Shard, shard_of
from ._trail import Hop, Kind
from ._words import explain, label, library_frames, number, visible
