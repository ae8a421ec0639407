"""`watch`: a step function that raises `Alarm` on the first call that goes bad."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ... import runtime
from ..._compat import Function, PyTree, jaxprs, tracing
from ..._source import warn_at_caller
from ..._values import NON_FINITE, BadCount
from ...errors import ArgumentTypeError, ToolkitError, UsageError
from ...replay import Filter, passing
from .._debugger import Debugger
from .._diagnosis import Diagnosis
from .._why import passes_infinity_through
from ._pending import PendingCall, PendingCalls
from ._watched_call import JitCaller, recorded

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


def watch(
    fn: Callable[P, R], until: str | Filter = "has_inf_or_nan", ahead: int = 16
) -> Callable[P, R]:
    """`fn`, which raises `Alarm` when a call's results hold NaN or inf.

    `watch(jax.jit(fn))` runs at jit speed. Any other function runs its Python code on every call,
    and is recorded as it does.

    In a loop the host may run `ahead` of the device by so many calls, so the alarm may come from a
    later call than the one that it is about. The function's `.wait()` tests those that are left.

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
    if not isinstance(ahead, int) or ahead < 0:
        raise UsageError(f"`ahead` is a number of calls, or 0 for none, and not {ahead!r:.60}.")
    watcher = _Watcher(fn, until if callable(until) else None, ahead)

    @functools.wraps(fn, updated=())
    def watched(*args: P.args, **kwargs: P.kwargs) -> R:
        return watcher.call(args, kwargs)

    watched.wait = functools.partial(watcher.test, 0)  # type: ignore[attr-defined]
    weakref.finalize(watched, watcher.report)  # At exit, too.
    return watched


class _Watcher:
    def __init__(self, fn: Function, predicate: Filter | None, ahead: int) -> None:
        self._predicate, self._ahead = predicate, ahead
        options = None if predicate else tracing.jit_options(fn)
        self._caller = (
            functools.partial(recorded, fn) if options is None else JitCaller(fn, options)
        )
        self._allowed: dict[int, BadCount] = {}  # The infinities that each result may hold.
        self._steps, self._pending = itertools.count(), PendingCalls()
        self._is_suspect = True  # The latest test had to count, which takes the results themselves.
        self._reported: Alarm | None = None

    def call(self, args: PyTree, kwargs: PyTree) -> PyTree:
        eager = tracing.state.trace is tracing.eval_trace
        if not eager and any(isinstance(x, jaxprs.Tracer) for x in jax.tree.leaves((args, kwargs))):
            raise UsageError(
                "A watched function cannot be traced, as it must see values. Put `watch` outside: "
                "`watch(jax.jit(step))`, and not `jax.jit(watch(step))`."
            )
        self._reported = None
        self.test(self._ahead)
        step = next(self._steps)
        if runtime.is_active():  # Pending work may read what this call donates.
            runtime.cut("a watched function was called")
        with jaxprs.eagerly():
            outcome = self._caller(args, kwargs)
            if not (step or outcome.leaves or self._predicate):
                warn_at_caller(
                    "The watched call gave no array, so it can raise no alarm. Return the arrays "
                    "to test, in containers that JAX knows as pytrees."
                )
            self._pending.append(call := PendingCall(step, outcome))
        self.test(self._ahead if self._may_leave(call, (args, kwargs)) else 0)
        return outcome.result

    def _may_leave(self, call: PendingCall, arguments: PyTree) -> bool:
        """Whether the call may be tested later. A caller that handles the alarm needs it now."""
        if self._is_suspect or self._predicate or not self._ahead or jax.process_count() > 1:
            return False
        if (len(self._pending) == 1 and call.is_brief()) or not runtime.stack().error_ends_loop:
            return False
        if (shell := sys.modules.get("IPython")) and (shell := shell.get_ipython()):
            shell.events.register("post_run_cell", _report_all)
        _running_ahead.add(self)
        return call.detach(arguments)

    def test(self, ahead: int) -> None:
        """Raise for the first bad call among those that have ended, or that are waited for."""
        if alarm := self._reported:
            self._reported = None
            raise alarm
        while self._pending and self._pending.is_due(ahead):
            call = self._pending.popleft()
            with jaxprs.eagerly():
                alarm = self._test_tensors(call) if self._predicate else self._test_results(call)
            if alarm:
                self._pending.clear()  # They only follow from it.
                raise alarm

    def report(self) -> None:
        """Warn of an alarm that no call is left to raise."""
        try:
            if self._pending:
                self.test(0)
        except Alarm as alarm:
            self._reported = alarm
            warn_at_caller(
                f"At step {alarm.step}, {alarm.tensor} holds NaN or inf. The loop ended before "
                "that was known. After it, the watched function's `.wait()` raises the alarm.",
                RuntimeWarning,
            )

    def _test_results(self, call: PendingCall) -> Alarm | None:
        suspects, worst = call.sums.suspects(), None
        self._is_suspect = bool(suspects)
        for slot, count in call.bad_results(suspects).items() if suspects else ():
            if not call.step and not count.nan and passes_infinity_through(call.debugger, slot):
                self._allowed[slot] = count
            elif NON_FINITE.got_worse(self._allowed.get(slot, BadCount()), count):
                worst = slot
                break
        if not _anywhere(worst is not None):
            return None
        name = None if worst is None else call.debugger.graph.outputs[worst].name
        return _alarm(call.debugger, name, "holds NaN or inf", "`.why()` finds the cause")

    def _test_tensors(self, call: PendingCall) -> Alarm | None:
        assert self._predicate
        debugger = call.debugger
        tensors = [tensor for node in debugger.graph.nodes for tensor in node.outputs]
        passed = passing(debugger.replay, tensors, self._predicate).passed
        if not _anywhere(bool(passed)):
            return None
        debugger.add_tensor_filter("until", self._predicate)
        name = next((tensor.name for tensor in tensors if tensor in passed), None)
        return _alarm(debugger, name, "passes the filter", "`lt -f until` lists all that do")


_running_ahead = weakref.WeakSet[_Watcher]()


def _report_all(*_: object) -> None:
    for watcher in list(_running_ahead):
        watcher.report()


def _alarm(debugger: Debugger, name: str | None, verdict: str, hint: str) -> Alarm:
    step, subject = debugger.recording.step, name or "a tensor of another process"
    assert step is not None
    alarm = Alarm(
        f"At step {step}, {subject} {verdict}. This error's `.debugger` is open on that "
        f"call, and its {hint}."
    )
    alarm.step, alarm.debugger, alarm.tensor = step, debugger, name
    return alarm


def _anywhere(flag: bool) -> bool:
    """Whether the flag is set on any process."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.asarray(flag)).any())
