"""`diff`: the first tensor at which two runs part."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from .. import runtime
from .._compat import Device
from ..analysis import compare
from ..errors import ArgumentTypeError, UsageError
from ..graph import Missing
from ..replay import Recording, replaying
from ._debugger import Debugger
from ._difference import Difference, describe


def diff(
    a: Debugger,
    b: Debugger | None = None,
    *,
    device: Device | str | None = None,
    tolerance: float | None = None,
) -> Difference | None:
    """The first tensor at which two runs part, or None when they agree.

    `diff(a, device="cpu:1")` compares a run with the same graph and inputs on another device.
    The relative `tolerance` suits the coarsest dtype that a tensor was computed in, unless given.
    """
    if not isinstance(a, Debugger) or not isinstance(b, Debugger | None):
        raise ArgumentTypeError("`diff` takes debuggers, as in `diff(debug(f, x), debug(g, x))`.")
    if (b is None) == (device is None):
        raise UsageError("`diff` needs a second debugger or a `device`, and not both.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise UsageError(f"A tolerance is a number, 0 or more, not {tolerance!r:.80}.")
    with replaying(), np.errstate(all="ignore"):
        b = b or _moved(a, runtime.find_device(device))
        found = compare(a.replay, b.replay, tolerance)
        return describe(found, (a, b)) if found else None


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
