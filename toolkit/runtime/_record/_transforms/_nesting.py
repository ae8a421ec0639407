"""Which traces record, and how JAX's own come to be among them."""

from __future__ import annotations

from typing import Any

from ...._compat import interpreters
from .._lazy_trace import LazyTrace
from ._jvp import JvpTrace, JVPTracer
from ._tape import Tape, Taped
from ._vmap import BatchTracer, VmapTrace

TRACES = frozenset({LazyTrace, Tape, VmapTrace, JvpTrace})
TRACERS = Taped, BatchTracer, JVPTracer


def extend_trace(trace: Any) -> None:
    """Have a new trace of `vmap` or `jvp` record, if the one beneath it does."""
    if type(parent := trace.parent_trace) not in TRACES:
        return
    if type(trace) is interpreters.JVPTrace:
        trace.__class__, trace.session = JvpTrace, parent.session
    elif type(trace) is interpreters.BatchTrace and interpreters.is_plain_axis(trace.axis_data):
        trace.__class__, trace.session = VmapTrace, parent.session
