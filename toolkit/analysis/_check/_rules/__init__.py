"""The rules of `check`. Importing a file adds those in it to the table.

A rule finds its places in the graph, yields probes for the values there, and then yields `Breach`
for each sighting that is not one of its innocent twins: the programs that do the same on purpose.
CONTRIBUTING.md shows how to add one.
"""

from . import (
    _custom_rules,
    _examples,
    _future,
    _gradients,
    _indices,
    _layers,
    _markers,
    _numbers,
    _randomness,
    _shapes,
    _stale_jit,
    _state,
    _updates,
)
