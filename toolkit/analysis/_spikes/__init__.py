"""Faults that stay finite: a loss that spikes, or that slowly diverges.

`_curve` finds them in a curve of numbers, with NumPy alone, by comparing each step with the steps
just before it.
"""

from ._curve import Spike, find_spikes
