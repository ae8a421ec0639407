"""Tensors across the steps of a run. It opens no debugger, so the commands can use it.

`_finding` turns a name into tensors. `_reading` gets their values in each step, from the log or by
a replay, with one of `_reductions` applied on the device. `_series` has the `Series` that holds
them, and `_curves` the numbers that a run logged by itself. `_across` joins these for one run, and
`_one_step` stands in where there is only a loop inside one step.
"""

from ._across import Across, Steps
from ._curves import marks_of
from ._finding import Named, find_each
from ._one_step import has_iterations, series_within
from ._reductions import REDUCTIONS, Reduction, reduction, usual_reduction
from ._series import Series
