"""Switching lazy mode on and off, and the barrier."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax

from .._compat import hooks, tracing
from ..errors import UnsupportedJaxError, UsageError
from . import _array, _dispatch, _explain, _libraries, _ops, _session, _shortcuts, _sites, _tape
from ._devices import find_device
from ._history import DEFAULT_BUDGET, HISTORY, History
from ._metrics import TOTALS, Cut, Metrics
from ._pattern import PATTERNS
from ._segment import LOCK
from ._session import SESSIONS, Session
from ._trace import LazyTrace


class _Thread(threading.local):
    session: Session | None = None


_thread = _Thread()


def _install() -> None:
    if missing := hooks.missing():
        raise UnsupportedJaxError(
            f"Lazy mode cannot run on jax {jax.__version__}, which lacks {', '.join(missing)}. "
            "Install a release from 0.7.2 to 0.12.2, or a newer toolkit."
        )
    with LOCK:
        if "__int__" not in vars(_array.LazyArray):
            _array.register()
            _shortcuts.install_operators()
        hooks.install(
            hooks.Hooks(
                array_type=_array.LazyArray,
                tracer_type=_tape.Taped,
                is_lazy_trace=lambda trace: type(trace) is LazyTrace,
                before_delete=_dispatch.before_delete,
                materialize=_array.materialize,
                shortcut=_shortcuts.call,
                repeat=_dispatch.repeat,
                vjp=_tape.vjp,
            )
        )
        _libraries.adapt()


def reset() -> None:
    """Undo every patch, and let go of history and of all that was compiled."""
    with LOCK:
        for session in list(SESSIONS):
            session.cut("toolkit was unloaded")
        hooks.uninstall()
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
    try:
        with tracing.using_trace(session.trace):
            yield session
    finally:
        _thread.session = outer
        _libraries.adapt()
        session.barrier(
            "the cell ended" if cell else "lazy mode was left", session.entry, ends_cell=cell
        )
        SESSIONS.remove(session)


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
    outer, trace = _thread.session, tracing.state.trace
    with contextlib.nullcontext() if device is None else jax.default_device(device):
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
        settle()


def settle() -> None:
    """Launch what is pending and wait for it, without ending the step."""
    if (session := _thread.session) is not None:
        session.cut("a timer needed the result")
    with LOCK:
        launched = [x._real for handle in _session.LAUNCHED if (x := handle()) is not None]
        _session.LAUNCHED.clear()
    _array.wait_for([x for x in launched if x is not None and not x.is_deleted()])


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
