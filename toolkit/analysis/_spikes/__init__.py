"""Faults that stay finite: a loss that spikes, or that slowly diverges.

`_curve` finds them in a curve, with NumPy alone.
"""

from ._curve import Spike, find_spikes
