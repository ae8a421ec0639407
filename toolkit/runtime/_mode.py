"""Switching lazy mode on and off, and the barrier."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator

import jax

from .._compat import Device, patches, tracing
from ..errors import UsageError
from . import _array, _call_sites, _record
from ._devices import find_device
from ._history import DEFAULT_BUDGET, History
from ._metrics import Cut, Metrics
from ._record import LazyTrace, Session
from ._state import RUNTIME

_thread = RUNTIME.thread


_HOOKS = patches.Hooks(
    array_type=_array.LazyArray,
    trace_type=LazyTrace,
    tracer_type=_record.Taped,
    before_delete=_record.before_delete,
    materialize=_array.materialize,
    shortcut=_record.record_call_of,
    repeat=_record.repeat_jit_call,
    vjp=_record.vjp,
)


def _install() -> None:
    with RUNTIME.lock:
        patches.install(_HOOKS)
        if "__int__" not in vars(_array.LazyArray):
            _array.register()
            _record.install_operators()


def reset() -> None:
    """Undo every patch, and let go of history and of all that was compiled."""
    with RUNTIME.lock:
        RUNTIME.reset()
        patches.uninstall()


@contextlib.contextmanager
def recording(
    history: History, budget: int, *, private: bool = False, cell: bool = False
) -> Iterator[Session]:
    """Record this thread's operations in a new session."""
    _install()
    outer, session = _thread.session, Session(history, budget, RUNTIME.sites.here(), private)
    _thread.session, session.trace = session, LazyTrace(session)
    RUNTIME.sessions.add(session)
    reason = "the cell ended" if cell else "lazy mode was left"
    with _thread.block() as block:
        block.callback(RUNTIME.sessions.remove, session)
        block.callback(session.barrier, reason, session.entry, ends_cell=cell)
        block.callback(patches.adapt_libraries)
        block.callback(setattr, _thread, "session", outer)
        block.enter_context(tracing.using_trace(session.trace))
        try:
            yield session
        finally:
            if (later := _thread.session) and later is not session:
                later.cut(reason)


def lazy(
    device: Device = None, history: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """Record JAX operations in this block, and run them fused. Leaving it is a barrier.

    `device` is a `jax.Device` or a name such as "cpu:1", and becomes JAX's default device.
    `history` is the budget in bytes for remembering how arrays were made, and 0 turns that off.
    """
    if history is not None and not (isinstance(history, int | float) and history >= 0):
        raise UsageError(f"`history` is a number of bytes, or 0 for none, and not {history!r}.")
    return _block(None if device is None else find_device(device), history, cell=False)


def lazy_cell(
    device: Device = None, history: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """`lazy` for a notebook's cell. Unlike a block that a loop repeats, each is a new place."""
    return _block(device, history, cell=True)


@contextlib.contextmanager
def _block(device: Device, history: int | None, cell: bool) -> Iterator[None]:
    _install()
    outer, trace = _thread.session, tracing.state.trace
    with _thread.block() as block:
        if device is not None:
            block.enter_context(jax.default_device(device))
        if trace is not tracing.eval_trace and type(trace) is not LazyTrace:
            yield  # Under `jit` or `grad`, that transformation decides what is computed.
            return
        if outer is not None and outer.history is not RUNTIME.history:
            yield  # The debugger is recording this code already, and must see all of it.
            return
        if outer is not None:
            outer.cut("another lazy block began")
        default = outer.budget if outer and outer.history is RUNTIME.history else DEFAULT_BUDGET
        with recording(RUNTIME.history, default if history is None else history, cell=cell):
            yield


def is_active() -> bool:
    """Whether this thread is in lazy mode."""
    return _thread.session is not None


def barrier(wait: bool = False) -> None:
    """Launch everything pending, and end the step. With `wait`, also block until it is done."""
    if (session := _thread.session) is not None:
        session.barrier("barrier", RUNTIME.sites.here())
    if wait:
        wait_for_pending()


def wait_for_pending() -> None:
    """Launch what is pending and wait for it, without ending the step."""
    if (session := _thread.session) is not None:
        session.cut("a timer needed the result")
    with RUNTIME.lock:
        launched = [x._real for handle in RUNTIME.launched if (x := handle()) is not None]
        RUNTIME.launched.clear()
    _array.wait_for([x for x in launched if x is not None and not x.is_deleted()])


def _before_fork() -> None:
    """A forked child cannot run XLA, so it must find every array computed."""
    RUNTIME.lock.acquire()
    RUNTIME.cut_all("the process forked")
    wait_for_pending()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=RUNTIME.lock.release,
        after_in_child=RUNTIME.lock.release,
    )


def metrics() -> Metrics:
    """A snapshot of the running totals. Shown, it explains each cut and each compile."""
    with RUNTIME.lock:
        cuts: collections.Counter[tuple[str, tuple[str, int]]] = collections.Counter()
        for (reason, site), times in RUNTIME.totals.cuts.items():
            cuts[reason, site.line] += times
        return Metrics(
            RUNTIME.totals.compiles,
            RUNTIME.totals.executions,
            RUNTIME.totals.ops + sum(session.pending_size for session in RUNTIME.sessions),
            RUNTIME.totals.recording_seconds,
            RUNTIME.totals.compiling_seconds,
            RUNTIME.totals.running_seconds,
            tuple(
                Cut(why, _call_sites.describe(line), times) for (why, line), times in cuts.items()
            ),
            tuple(RUNTIME.totals.compiled),
        )
