"""The compiled call in which a run-time check failed, from the error that it raised."""

from __future__ import annotations

import dataclasses
import inspect
import traceback
from types import FrameType
from typing import NamedTuple

import jax

from ... import runtime
from ..._compat import Function, Value, frames, libraries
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
        passed = [frame for e in chain_of(link) for frame, _ in traceback.walk_tb(e.__traceback__)]
        finders = libraries.compiled_call, runtime.dispatched_call
        if call := next(filter(None, (find(frame) for find in finders for frame in passed)), None):
            return _traced(call, link, link if is_check and isinstance(link, Exception) else None)
    return None


def _traced(call: frames.JitCall, error: BaseException, check: Exception | None) -> FailedCall:
    graph = trace(call.function, *call.args, **call.kwargs)
    leaves = enumerate(jax.tree.leaves((call.args, call.kwargs)))
    given = [x for i, x in leaves if i not in graph.fixed_arguments]
    forward = frames.forward_frames(error)
    steps = forward or traceback.walk_tb(error.__traceback__)
    users = [(frame, line) for frame, line in steps if is_user_file(frame.f_code.co_filename)]
    callers = tuple(Frame(f.f_code.co_filename, line, f.f_code.co_qualname) for f, line in users)
    if users and not _is_users(call.function):
        _name_inputs(graph, given, users[-1][0])
        for node in (node for node in walk(graph.body) if node.op != INPUT):
            phase = "backward" if forward else node.phase
            set_fields(node, stack=callers + node.stack, phase=phase)
            for tensor in node.outputs if forward else ():
                set_fields(tensor, phase=phase)
    step = runtime.step_after(given, callers[-1][:2]) if callers else None
    given = list(map(runtime.as_given, given))
    graph = dataclasses.replace(graph, arguments=tuple(runtime.materialize(given)))
    results = (Missing("the call raised."),) * len(graph.outputs)
    return FailedCall(Recording(graph, results, step, check), given)


def _is_users(function: Function) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and is_user_file(code.co_filename)


def _name_inputs(graph: Graph, given: list[Value], caller: FrameType) -> None:
    """Name the inputs of a new graph after the caller's variables that hold them."""
    held = (pair for variable in dict(caller.f_locals).items() for pair in held_arrays(*variable))
    names = {id(x): name for name, x in sorted(held, key=lambda pair: -pair[0].count("/"))}
    taken = {node.name for node in walk(graph.body)}
    for tensor, value in zip(graph.inputs, given):
        if (name := names.pop(id(value), None)) and name not in taken:
            set_fields(tensor.node, name=name)
