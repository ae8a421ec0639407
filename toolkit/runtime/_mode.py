"""Switching lazy mode on and off, and the barrier."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax

from .._compat import patches, tracing
from ..errors import UsageError
from . import _array, _dispatch, _explain, _ops, _session, _shortcuts, _sites, _tape
from ._devices import find_device
from ._history import DEFAULT_BUDGET, HISTORY, History
from ._metrics import TOTALS, Cut, Metrics
from ._pattern import PATTERNS
from ._segment import LOCK
from ._session import SESSIONS, Session
from ._trace import LazyTrace


class _Thread(threading.local):
    session: Session | None = None

    def __init__(self) -> None:
        self.blocks: list[_Block] = []  # Outermost first.


class _Block(contextlib.ExitStack):
    """What one `with` block changed on its thread, such as JAX's trace and default device.

    Generators and coroutines leave blocks in any order, but those changes only undo in reverse.
    So a block that is left too early stays in force until the later ones have been left too.
    """

    is_left = False

    def __enter__(self) -> _Block:
        _thread.blocks.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.is_left, blocks = True, _thread.blocks
        while blocks and blocks[-1].is_left:
            contextlib.ExitStack.__exit__(blocks.pop(), None, None, None)


_thread = _Thread()


_HOOKS = patches.Hooks(
    array_type=_array.LazyArray,
    trace_type=LazyTrace,
    tracer_type=_tape.Taped,
    before_delete=_dispatch.before_delete,
    materialize=_array.materialize,
    shortcut=_shortcuts.call,
    repeat=_dispatch.repeat,
    vjp=_tape.vjp,
)


def _install() -> None:
    with LOCK:
        patches.install(_HOOKS)
        if "__int__" not in vars(_array.LazyArray):
            _array.register()
            _shortcuts.install_operators()


def reset() -> None:
    """Undo every patch, and let go of history and of all that was compiled."""
    with LOCK:
        for session in list(SESSIONS):
            session.cut("toolkit was unloaded")
        patches.uninstall()
        HISTORY.clear()
        PATTERNS.clear()
        _sites.SITES.clear()
        _ops.forget()
        _explain.forget()


@contextlib.contextmanager
def recording(
    history: History, budget: int, *, private: bool = False, cell: bool = False
) -> Iterator[Session]:
    """Record this thread's operations in a new session."""
    _install()
    outer, session = _thread.session, Session(history, budget, _sites.here(), private)
    _thread.session, session.trace = session, LazyTrace(session)
    SESSIONS.add(session)
    reason = "the cell ended" if cell else "lazy mode was left"
    with _Block() as block:
        block.callback(SESSIONS.remove, session)
        block.callback(session.barrier, reason, session.entry, ends_cell=cell)
        block.callback(patches.adapt_libraries)
        block.callback(setattr, _thread, "session", outer)
        block.enter_context(tracing.using_trace(session.trace))
        try:
            yield session
        finally:
            if (later := _thread.session) not in (session, None):
                later.cut(reason)


def lazy(device: Any = None, history: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Record JAX operations in this block, and run them fused. Leaving it is a barrier.

    `device` is a `jax.Device` or a name such as "cpu:1", and becomes JAX's default device.
    `history` is the budget in bytes for remembering how arrays were made, and 0 turns that off.
    """
    if history is not None and not (isinstance(history, int | float) and history >= 0):
        raise UsageError(f"`history` is a number of bytes, or 0 for none, and not {history!r}.")
    return _block(None if device is None else find_device(device), history, cell=False)


def lazy_cell(
    device: Any = None, history: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """`lazy` for a notebook's cell. Unlike a block that a loop repeats, each is a new place."""
    return _block(device, history, cell=True)


@contextlib.contextmanager
def _block(device: Any, history: int | None, cell: bool) -> Iterator[None]:
    _install()
    outer, trace = _thread.session, tracing.state.trace
    with _Block() as block:
        if device is not None:
            block.enter_context(jax.default_device(device))
        if trace is not tracing.eval_trace and type(trace) is not LazyTrace:
            yield  # Under `jit` or `grad`, that transformation decides what is computed.
            return
        if outer is not None and outer.history is not HISTORY:
            yield  # The debugger is recording this code already, and must see all of it.
            return
        if outer is not None:
            outer.cut("another lazy block began")
        default = outer.budget if outer and outer.history is HISTORY else DEFAULT_BUDGET
        with recording(HISTORY, default if history is None else history, cell=cell):
            yield


def is_active() -> bool:
    """Whether this thread is in lazy mode."""
    return _thread.session is not None


def barrier(wait: bool = False) -> None:
    """Launch everything pending, and end the step. With `wait`, also block until it is done."""
    if (session := _thread.session) is not None:
        session.barrier("barrier", _sites.here())
    if wait:
        wait_for_pending()


def wait_for_pending() -> None:
    """Launch what is pending and wait for it, without ending the step."""
    if (session := _thread.session) is not None:
        session.cut("a timer needed the result")
    with LOCK:
        launched = [x._real for handle in _session.LAUNCHED if (x := handle()) is not None]
        _session.LAUNCHED.clear()
    _array.wait_for([x for x in launched if x is not None and not x.is_deleted()])


def _before_fork() -> None:
    """A forked child cannot run XLA, so it must find every array computed."""
    LOCK.acquire()
    for session in list(SESSIONS):
        session.cut("the process forked")
    wait_for_pending()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def metrics() -> Metrics:
    """A snapshot of the running totals. Shown, it explains each cut and each compile."""
    with LOCK:
        cuts: collections.Counter[tuple[str, tuple[str, int]]] = collections.Counter()
        for (reason, site), times in TOTALS.cuts.items():
            cuts[reason, site.line] += times
        return Metrics(
            TOTALS.compiles,
            TOTALS.executions,
            TOTALS.ops + sum(session.segment.size for session in SESSIONS if session.segment),
            TOTALS.recording_seconds,
            TOTALS.compiling_seconds,
            TOTALS.running_seconds,
            tuple(Cut(why, _sites.describe(line), times) for (why, line), times in cuts.items()),
            tuple(TOTALS.compiled),
        )
