"""The compiled call in which a run-time check failed, from the error that it raised."""

from __future__ import annotations

import dataclasses
import traceback
from typing import NamedTuple

import jax

from ... import runtime
from ..._compat import Value, libraries
from ...graph import Missing, trace
from ...replay import Recording
from ._frames import chain_of


class FailedCall(NamedTuple):
    recording: Recording
    given: list[Value]  # Each input as the call got it, with any history that it has.


def failed_call(error: BaseException) -> FailedCall | None:
    """The graph comes from tracing, so that no effect happens twice.

    `jax_debug_nans` counts as a check, of the call's results.
    """
    for link in chain_of(error):
        is_check = isinstance(link, Exception) and libraries.check_message(link)
        if not (is_check or isinstance(link, FloatingPointError)):
            continue
        frames = (frame for e in chain_of(link) for frame, _ in traceback.walk_tb(e.__traceback__))
        if call := next(filter(None, map(libraries.compiled_call, frames)), None):
            graph = trace(call.function, *call.args, **call.kwargs)
            leaves = enumerate(jax.tree.leaves((call.args, call.kwargs)))
            given = [x for i, x in leaves if i not in graph.fixed_arguments]
            graph = dataclasses.replace(graph, arguments=tuple(runtime.materialize(given)))
            results = (Missing("the call raised."),) * len(graph.outputs)
            raised = link if is_check and isinstance(link, Exception) else None
            return FailedCall(Recording(graph, results, error=raised), given)
    return None
