"""Switching lazy mode on and off, and the barrier."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator

import jax

from .._compat import Device, patches, tracing
from .._source import CallStack
from ..errors import UsageError
from . import _array, _call_sites, _record
from ._devices import find_device
from ._log import Budgets
from ._metrics import Cut, Metrics
from ._record import LazyTrace, Session
from ._state import RUNTIME

_thread = RUNTIME.thread
_ENDLESS = 1 << 62  # Bytes, for a budget of `math.inf`.


_HOOKS = patches.Hooks(
    array_type=_array.LazyArray,
    trace_type=LazyTrace,
    tracer_type=_record.Taped,
    recording_types=_record.TRACES,
    operand_types=frozenset({_array.LazyArray, *_record.TRACERS}),
    before_delete=_record.before_delete,
    materialize=_array.materialize,
    note_use=_array.note_use,
    shortcut=_record.record_call_of,
    index=_record.record_index,
    repeat=_record.repeat_call,
    jit_log=lambda: RUNTIME.recompiles if _thread.session and not _thread.session.private else None,
    dispatch=_record.dispatch_jit,
    vjp=_record.vjp,
    extend=_record.extend_trace,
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
def recording(budgets: Budgets, *, private: bool = False, cell: bool = False) -> Iterator[Session]:
    """Record this thread's operations in a new session."""
    _install()
    outer, session = _thread.session, Session(budgets, RUNTIME.sites.here(), private)
    _thread.session, session.trace = session, LazyTrace(session)
    RUNTIME.sessions.add(session)
    reason = "the cell ended" if cell else "lazy mode was left"
    with _thread.block() as block:
        block.callback(RUNTIME.sessions.remove, session)
        block.enter_context(patches.jit_entrance.applied(_HOOKS))
        block.callback(session.finish, reason)
        block.callback(patches.adapt_libraries)
        block.callback(setattr, _thread, "session", outer)
        block.enter_context(tracing.using_trace(session.trace))
        try:
            yield session
        finally:
            if (later := _thread.session) and later is not session:
                later.cut(reason)


def lazy(
    device: Device = None, history: int | None = None, disk: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """Record JAX operations in this block, and run them fused. Leaving it launches what is pending.

    `device` is a `jax.Device` or a name such as "cpu:1", and becomes JAX's default device.
    `history` is the bytes of the host's memory for remembering the run, and 0 turns that off.
    `disk` is the bytes that may spill to a private file: by default 16 GiB, or a quarter of what
    is free.
    """
    for name, size in ("history", history), ("disk", disk):
        if size is not None and not (isinstance(size, int | float) and size >= 0):
            raise UsageError(f"`{name}` is a number of bytes, or 0 for none, and not {size!r}.")
    return _block(None if device is None else find_device(device), history, disk, cell=False)


def lazy_cell(
    device: Device = None, history: int | None = None, disk: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """`lazy` for a notebook's cell."""
    return _block(device, history, disk, cell=True)


@contextlib.contextmanager
def _block(device: Device, history: int | None, disk: int | None, cell: bool) -> Iterator[None]:
    _install()
    outer, trace = _thread.session, tracing.state.trace
    with _thread.block() as block:
        if device is not None:
            block.enter_context(jax.default_device(device))
        if trace is not tracing.eval_trace and type(trace) is not LazyTrace:
            yield  # Under `jit` or `grad`, that transformation decides what is computed.
            return
        if outer is not None and outer.private:
            yield  # The debugger is recording this code already, and must see all of it.
            return
        if outer is not None:
            outer.cut("another lazy block began")
        host, spilled = outer.budgets if outer else Budgets()
        budgets = Budgets(
            host if history is None else int(min(history, _ENDLESS)),
            spilled if disk is None else int(min(disk, _ENDLESS)),
        )
        with recording(budgets, cell=cell):
            yield


def is_active() -> bool:
    """Whether this thread is in lazy mode."""
    return _thread.session is not None


def barrier(wait: bool = False) -> None:
    """Launch everything pending, and end a loop's step. With `wait`, block until it is done."""
    if (session := _thread.session) is not None:
        session.barrier(RUNTIME.sites.here())
    if wait:
        wait_for_pending()


def cut(reason: str) -> None:
    """Launch what this thread has pending, without ending the step."""
    if (session := _thread.session) is not None:
        session.cut(reason)


def wait_for_pending() -> None:
    """Launch what is pending and wait for it, without ending the step."""
    cut("a timer needed the result")
    with RUNTIME.lock:
        launched = [getattr(x := handle(), "_real", x) for handle in RUNTIME.launched]
        launched += [x for _, x in RUNTIME.log.scalars.waiting]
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
            RUNTIME.recompiles.listed(),
            RUNTIME.compiler.steady.listed(),
        )


def stack() -> CallStack:
    """The caller's stack, which is studied only once."""
    return RUNTIME.sites.here().stack
