"""The compiled call in which a run-time check failed, from the error that it raised."""

from __future__ import annotations

import dataclasses
import inspect
import traceback
from typing import NamedTuple

import jax

from ... import runtime
from ..._compat import Function, Value, libraries
from ..._source import Frame, is_user_file
from ...graph import INPUT, Graph, Missing, set_fields, trace, walk
from ...replay import Recording
from ._frames import chain_of
from ._held import held_arrays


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
        frames = [frame for e in chain_of(link) for frame, _ in traceback.walk_tb(e.__traceback__)]
        finders = libraries.compiled_call, runtime.dispatched_call
        if call := next(filter(None, (find(frame) for find in finders for frame in frames)), None):
            graph = trace(call.function, *call.args, **call.kwargs)
            leaves = enumerate(jax.tree.leaves((call.args, call.kwargs)))
            given = [x for i, x in leaves if i not in graph.fixed_arguments]
            if not _is_users(call.function):
                _place_under_caller(graph, given, link)
            given = list(map(runtime.as_given, given))
            graph = dataclasses.replace(graph, arguments=tuple(runtime.materialize(given)))
            results = (Missing("the call raised."),) * len(graph.outputs)
            raised = link if is_check and isinstance(link, Exception) else None
            return FailedCall(Recording(graph, results, error=raised), given)
    return None


def _is_users(function: Function) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and is_user_file(code.co_filename)


def _place_under_caller(graph: Graph, given: list[Value], error: BaseException) -> None:
    """Give the new graph of a library's function the user's lines and variables."""
    steps = traceback.walk_tb(error.__traceback__)
    users = [(f, line) for f, line in steps if is_user_file(f.f_code.co_filename)]
    callers = tuple(Frame(f.f_code.co_filename, line, f.f_code.co_qualname) for f, line in users)
    nodes = list(walk(graph.body))
    for node in nodes:
        if node.op != INPUT:
            set_fields(node, stack=callers + node.stack)
    variables = (pair for frame, _ in users[-1:] for pair in frame.f_locals.items())
    names = {id(x): name for pair in variables for name, x in held_arrays(*pair)}
    taken = {node.name for node in nodes}
    for tensor, value in zip(graph.inputs, given):
        if (name := names.pop(id(value), None)) and name not in taken:
            set_fields(tensor.node, name=name)
