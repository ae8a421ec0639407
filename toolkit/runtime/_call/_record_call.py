"""Recording one call for the debugger, and watching the steps of a loop."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ..._compat import Function, PyTree, Value, jaxprs, patches, tracing
from ..._progress import USER_CODE, report, shown
from ..._source import (
    Activity,
    CodeFrame,
    argument_names,
    captured_variables,
    leaf_names,
    reachable_arrays,
    warn_at_caller,
)
from ..._values import snapshot
from ...graph import Missing, set_fields
from ...replay import Recording
from .._array import force, is_lazy
from .._log import Budgets
from .._mode import recording
from .._recall import Assembly, undeleted
from .._record import Session
from .._state import RUNTIME
from ._crossings import Crossings
from ._failures import failed_operands
from ._numpy import Follower, for_jax, plain
from ._stand_ins import StandIns

_JITTED = type(jax.jit(lambda: None))


def record(fn: Function, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Recording]:
    """Run `fn` once, with its effects, and keep every operation. An error is kept, not raised."""
    with shown():
        report(USER_CODE)
        result, _, finish = _record(fn, args, kwargs, stand_in=True)
        report("Building the graph")
        return result, finish()


def record_later(
    fn: Function, /, *args: PyTree, **kwargs: PyTree
) -> tuple[PyTree, Exception | None, Callable[[], Recording]]:
    """As `record`, but it gives the error, and a function that builds the recording if asked.

    `fn` gets the very arrays that are given, so what NumPy computes from them is not recorded.
    """
    # A float that is a new object can be told from equal ones wherever it is used.
    args = tuple(x * 1.0 if type(x) is float else x for x in args)
    kwargs = {name: x * 1.0 if type(x) is float else x for name, x in kwargs.items()}
    return _record(fn, args, kwargs, stand_in=False)


def _record(
    fn: Function, args: tuple[Value, ...], kwargs: dict[str, PyTree], stand_in: bool
) -> tuple[PyTree, Exception | None, Callable[[], Recording]]:
    result, error = None, None
    names = argument_names(fn, args, kwargs)
    given, call_tree = jax.tree.flatten((args, kwargs))
    jitted = isinstance(fn, _JITTED)
    if outer := RUNTIME.thread.session:  # What `fn` captures from it must exist before the call.
        outer.cut("the debugger recorded a call")
    with recording(Budgets(), private=True) as session, contextlib.ExitStack() as afterwards:
        crossings = Crossings(session)
        follower = Follower(session, crossings)
        afterwards.callback(follower.close)
        if stand_in:
            stand_ins = StandIns(session, follower, jitted)
            afterwards.callback(stand_ins.restore)
            afterwards.enter_context(patches.converted_operands.applied(for_jax))
            args, kwargs = stand_ins.of((args, kwargs))
        with jaxprs.eagerly():
            passed = jax.tree.leaves((args, kwargs))
            scalars = [for_jax(x) for x in passed if stand_in and isinstance(x, np.floating)]
            scalars = list(filter(is_lazy, scalars))
            named = zip(names, map(for_jax, passed))
            arguments = [
                (name, x, snapshot(force(x), canonical=True)) for name, x in named if _is_array(x)
            ]
        # An array that got no stand-in may be in the function's hands in another way too.
        bare = collections.Counter([id(x) for x, y in zip(given, passed) if x is y])
        roots = list(captured_variables(inspect.unwrap(fn)))
        for listeners, note in (RUNTIME.on_read, crossings.read), (RUNTIME.on_use, crossings.use):
            listeners.append(note)
            afterwards.callback(listeners.remove, note)
        try:
            result = fn(*args, **kwargs)
        except Exception as raised:
            error, result = raised, failed_operands(raised) if stand_in else None
        numbers = jax.tree.map(lambda x: x if _is_array(x := for_jax(x)) else None, result)
        (leaves, structure), paths = jax.tree.flatten(numbers), leaf_names("", numbers)
    try:
        values = list(map(force, leaves))
    except RuntimeError as raised:
        error, values = raised, [Missing(str(raised))] * len(leaves)
    on_host = [name for name, x in zip(names, given) if isinstance(x, np.ndarray) and _is_array(x)]
    # Only a float that was made for this call is not also another argument, or a literal.
    made = [x for _, x, _ in arguments] if stand_in else [*args, *kwargs.values()]
    reused = set(map(id, given)) if stand_in else ()
    known = [x for x in made if isinstance(x, float) and id(x) not in reused]
    known += scalars

    def finish() -> Recording:
        assembly = Assembly()
        for name, x, value in arguments:
            assembly.argument(name, x, value, undeleted(session.copies, value))
        segments = [segment for segment in session.segments if segment.size]
        assembly.add_segments(segments, session.copies)
        recorder = assembly.recorder
        tensors = [
            assembly.find(x) or recorder.constant(force(x), jaxprs.typeof(x)) for x in leaves
        ]
        graph = recorder.finish(tensors, structure, paths=paths)
        graph = dataclasses.replace(graph, call_tree=call_tree)
        crossings.mark(graph, assembly, segments, known, jitted)
        followed = set(map(id, known))
        stacks = {site.stack for segment in segments for site in segment.trail[::2]}
        called = [stack.frames[session.entry.stack.shared_depth(stack) :] for stack in stacks]
        exposed = any(bare[id(x)] and isinstance(x, jax.Array) for _, x, _ in arguments)
        captured = set(map(id, reachable_arrays(roots))) if exposed else set()
        for tensor, (name, x, _) in zip(graph.inputs, arguments):
            if isinstance(x, float | np.ndarray) and id(x) not in followed:
                set_fields(tensor, traced_until=tensor)
            elif type(x) is float and not jitted and _may_decide(name, called):
                set_fields(tensor, read_after=tensor)
            elif bare[id(x)] > 1:
                set_fields(tensor.node, doubt="the function is given that very array twice")
            elif bare[id(x)] and id(x) in captured:
                set_fields(tensor.node, doubt="the function also captures that very array")
        if stand_in and on_host and error is None:
            unread = (
                name
                for tensor, (name, _, _) in zip(graph.inputs, arguments)
                if name in on_host and not graph.readers.get(tensor) and tensor not in tensors
            )
            from_numpy = session.uploads or any(isinstance(x, np.ndarray) for x in leaves)
            _warn_of_gap(follower.missed, next(unread, None) if from_numpy else None)
        return Recording(graph, tuple(values), None, error)

    weakref.finalize(finish, _release, session)
    if error is None:
        result = jax.tree.map(
            lambda x: force(x) if is_lazy(x) and x._segment.session is session else plain(x), result
        )
    return result, error, finish


def _may_decide(name: str, stacks: Sequence[Sequence[CodeFrame]]) -> bool:
    """Whether Python may have acted on a float argument. Unlike an array, it cannot tell."""
    keys = tuple(name.split("/"))
    owners = ([f.code for f in x if f.is_shown and keys[0] in f.code.co_varnames] for x in stacks)
    codes, activity = {found[0] for found in owners if found}, Activity(stacks)
    return not codes or not all(activity.only_computes_with(code, keys) for code in codes)


def _release(session: Session) -> None:
    """Let go of the call's arrays at once, and not when its cycles are collected."""
    for segment in session.segments:
        segment.release()
    session.copies.clear()


def _warn_of_gap(missed: str | None, unread: str | None) -> None:
    if missed or unread:
        warn_at_caller(
            "Part of what the function computes from its NumPy arguments could not be recorded, "
            f"starting with {missed or f'its use of {unread}'}. Its results are right, but the "
            "graph has gaps. To close them, give it JAX arrays and use `jax.numpy`.",
            RuntimeWarning,
        )


def _is_array(x: Value) -> bool:
    return (
        isinstance(x, jax.Array | float)
        or tracing.is_ref(x)
        or (isinstance(x, np.ndarray) and x.dtype.kind not in "OSUMm")
    )
