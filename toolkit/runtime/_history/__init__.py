"""Keeping launched segments, and their inputs, within a budget.

`_retention` decides what goes first. Before a segment goes, `_flight_recorder` pins it if its step
made NaN or inf. `_copies` replaces the inputs that are about to be donated.
"""

from ._copies import Copies, Part, copies_of, whole
from ._retention import DEFAULT_BUDGET, LEFT_BUDGET, MOST_REPEATS, History, unbox
