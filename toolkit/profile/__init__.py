"""What a graph costs: FLOPs, bytes, parameters, memory and time.

`_cost` counts one run of one operation from its shapes, and `_run_counts` how often each node runs.
`Profile` multiplies the two, and groups and reports the result, with the peak from `_peak_memory`
and the parameters that `_model` finds. Only `_timing` measures: it runs each node alone, for `lp`.
"""

from ._cost import Cost, shard_count
from ._model import parameters_of
from ._peak_memory import Peak
from ._profile import Profile
from ._timing import REPEATS, timings
