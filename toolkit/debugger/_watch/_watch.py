"""`watch`: a step function that raises `Alarm` on the first call that goes bad."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ... import runtime
from ..._compat import Function, PyTree, jaxprs, tracing
from ..._source import warn_at_caller
from ..._values import NON_FINITE, BadCount, count_bad_of_each
from ...errors import ArgumentTypeError, ToolkitError, UsageError
from ...replay import Filter, RunningLoop, passing
from .._debugger import Debugger
from .._diagnosis import Diagnosis
from .._why import passes_infinity_through
from ._watched_call import JitCaller, Outcome, recorded

P = ParamSpec("P")
R = TypeVar("R")


class Alarm(ToolkitError, FloatingPointError):
    """A watched call went bad. `step` counts the calls from 0, and `debugger` is open on this one.

    `tensor` names the first bad result, or the first tensor that passed the filter. It is None
    when only another process has one.
    """

    step: int
    debugger: Debugger
    tensor: str | None

    def why(self) -> Diagnosis | None:
        """The cause of the call's NaN or inf."""
        return self.debugger.why()


def watch(fn: Callable[P, R], until: str | Filter = "has_inf_or_nan") -> Callable[P, R]:
    """`fn`, which raises `Alarm` when a call's results hold NaN or inf.

    `watch(jax.jit(fn))` runs at jit speed. Any other function runs its Python code on every call,
    and is recorded as it does.

    An infinity that the first call only passes through from its arguments, such as a mask in the
    state, raises nothing. `until` may instead be a `predicate(tensor, value)`, and then every call
    is replayed to test each of its tensors. Under `jax.distributed`, every process must make each
    call, and they all raise at the same step.
    """
    if not callable(fn):
        raise ArgumentTypeError(f"`watch` takes a function, not a {type(fn).__name__}.")
    if not callable(until) and not (isinstance(until, str) and until == "has_inf_or_nan"):
        raise UsageError(
            f'There is no filter {until!r:.80}. `until` is "has_inf_or_nan", or a function of '
            "(tensor, value)."
        )
    watcher = _Watcher(fn, until if callable(until) else None)

    @functools.wraps(fn, updated=())
    def watched(*args: P.args, **kwargs: P.kwargs) -> R:
        return watcher.call(args, kwargs)

    return watched


class _Watcher:
    def __init__(self, fn: Function, predicate: Filter | None) -> None:
        self._predicate = predicate
        options = None if predicate else tracing.jit_options(fn)
        self._caller = (
            functools.partial(recorded, fn) if options is None else JitCaller(fn, options)
        )
        self._allowed: dict[int, BadCount] = {}  # The infinities that each result may hold.
        self._calls = RunningLoop()

    def call(self, args: PyTree, kwargs: PyTree) -> PyTree:
        eager = tracing.state.trace is tracing.eval_trace
        if not eager and any(isinstance(x, jaxprs.Tracer) for x in jax.tree.leaves((args, kwargs))):
            raise UsageError(
                "A watched function cannot be traced, as it must see values. Put `watch` outside: "
                "`watch(jax.jit(step))`, and not `jax.jit(watch(step))`."
            )
        step = self._calls.next_number()
        if runtime.is_active():  # Pending work may read what this call donates.
            runtime.wait_for_pending()
        with jaxprs.eagerly():
            outcome = self._caller(args, kwargs)
            self._calls.hold(step, outcome.recording)
            try:
                if self._predicate:
                    self._test_tensors(step, self._predicate)
                else:
                    self._test_results(step, outcome)
            finally:
                self._calls.forget(step)
        return outcome.result

    def _test_results(self, step: int, outcome: Outcome) -> None:
        if not step and not outcome.leaves():
            warn_at_caller(
                "The watched call gave no array, so it can raise no alarm. Return the arrays to "
                "test, in containers that JAX knows as pytrees."
            )
        bad = _bad_results(outcome)
        if not bad and jax.process_count() == 1:
            return
        debugger, worst = functools.cache(lambda: Debugger(self._calls.recording(step))), None
        for slot, count in bad.items():
            if not step and not count.nan and passes_infinity_through(debugger(), slot):
                self._allowed[slot] = count
            elif NON_FINITE.got_worse(self._allowed.get(slot, BadCount()), count):
                worst = slot
                break
        if _anywhere(worst is not None):
            name = None if worst is None else debugger().graph.outputs[worst].name
            raise _alarm(debugger(), name, "holds NaN or inf", "`.why()` finds the cause")

    def _test_tensors(self, step: int, predicate: Filter) -> None:
        debugger = Debugger(self._calls.recording(step))
        tensors = [tensor for node in debugger.graph.nodes for tensor in node.outputs]
        passed = passing(debugger.replay, tensors, predicate).passed
        if _anywhere(bool(passed)):
            debugger.add_tensor_filter("until", predicate)
            name = next((tensor.name for tensor in tensors if tensor in passed), None)
            raise _alarm(debugger, name, "passes the filter", "`lt -f until` lists all that do")


def _alarm(debugger: Debugger, name: str | None, verdict: str, hint: str) -> Alarm:
    step, subject = debugger.recording.step, name or "a tensor of another process"
    assert step is not None
    alarm = Alarm(
        f"At step {step}, {subject} {verdict}. This error's `.debugger` is open on that "
        f"call, and its {hint}."
    )
    alarm.step, alarm.debugger, alarm.tensor = step, debugger, name
    return alarm


def _bad_results(outcome: Outcome) -> dict[int, BadCount]:
    """The counts of the results that hold NaN or inf, by position."""
    with jax.transfer_guard_device_to_host("allow"):
        sums = None if outcome.sums is None else np.asarray(outcome.sums)
    if sums is not None and np.isfinite(sums).all():
        return {}
    counts = count_bad_of_each(outcome.leaves(), sums)
    return {slot: count for slot, count in enumerate(counts) if count}


def _anywhere(flag: bool) -> bool:
    """Whether the flag is set on any process."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.asarray(flag)).any())
