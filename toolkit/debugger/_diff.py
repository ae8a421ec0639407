"""`diff`: the first tensor at which two runs part."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from .. import runtime
from .._compat import Device
from .._progress import shown
from ..analysis import compare, compare_arrays
from ..errors import ArgumentTypeError, UsageError
from ..graph import Missing
from ..replay import Recording, replaying
from ._debugger import Debugger
from ._difference import Difference, describe


def diff(
    a: Debugger,
    b: Debugger | Mapping[str, object] | None = None,
    *,
    device: Device | str | None = None,
    tolerance: float | None = None,
) -> Difference | None:
    """The first tensor at which two runs part, or None when they agree.

    `b` is a debugger, or a dict of another program's arrays in the order of computing, as from
    NumPy or PyTorch. `diff(a, device="cpu:1")` compares a run with the same graph and inputs on
    another device. Unless given, the relative `tolerance` suits the coarsest dtype or matmul
    precision that a tensor was computed in.
    """
    if not isinstance(a, Debugger) or not isinstance(b, Debugger | Mapping | None):
        raise ArgumentTypeError(
            "`diff` takes a debugger, and then another or a dict of arrays, as in "
            "`diff(debug(f, x), debug(g, x))` or `diff(debug(f, x), {'hidden': array})`."
        )
    if (b is None) == (device is None):
        raise UsageError("`diff` needs something to compare with or a `device`, and not both.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise UsageError(f"A tolerance is a number, 0 or more, not {tolerance!r:.80}.")
    with shown(), replaying(), np.errstate(all="ignore"):
        if isinstance(b, Mapping):
            found = compare_arrays(a.graph, a.replay, b, tolerance)
            return describe(found, a, None) if found else None
        b = b or _moved(a, runtime.find_device(device))
        found = compare(a.replay, b.replay, tolerance)
        return describe(found, a, b) if found else None


def _moved(debugger: Debugger, device: Device) -> Debugger:
    """A debugger on the same graph and inputs, whose replay runs on `device`."""
    graph = debugger.graph
    given = graph.arguments or ()
    arguments = tuple(x if isinstance(x, Missing) else jax.device_put(x, device) for x in given)
    results = (Missing("this run is only ever replayed."),) * len(graph.outputs)
    moved = dataclasses.replace(graph, arguments=arguments)
    other = Debugger(Recording(moved, results), sources=debugger.sources)
    other.replay.settings.moved_to = device
    return other
