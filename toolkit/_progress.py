"""Long work reports how far it is, and whoever watches it can stop it there.

XLA cannot be stopped, so while someone watches, it compiles on another thread. The work only waits
for that, and can stop waiting. Tracing and lowering stay on the work's own thread, with its trace
and its settings.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from ._compat import patches

__tracebackhide__ = True

T = TypeVar("T")

Watcher = Callable[[str, int, int], None]

Previewer = Callable[[Callable[[], Any]], None]  # It calls what it is given if it wants a view.

USER_CODE = "Running your code"  # A terminal shows no line meanwhile, since that code may print.

_PATIENCE = 1.0  # Seconds of work that need no sign of life.
_POLL = 0.1  # Seconds between two reports of work that is waiting.


@dataclasses.dataclass
class _Watch:
    watcher: Watcher
    previewer: Previewer | None
    latest: tuple[str, int, int] = ("Working", 0, 0)


_watch = contextvars.ContextVar[_Watch | None]("watch", default=None)


class Cancelled(BaseException):
    """Raised by a watcher. Like `KeyboardInterrupt`, it is no error for the work to handle."""


def report(what: str, done: int = 0, total: int = 0) -> None:
    """Say that `done` of `total` parts are finished. Call it only where it is safe to stop."""
    if watch := _watch.get():
        watch.latest = what, done, total
        watch.watcher(what, done, total)


def wait(what: str, has_ended: Callable[[float], object]) -> None:
    """Wait for something, and report meanwhile. `has_ended` may block for the seconds it gets."""
    watch, has_reported = _watch.get(), False
    while not has_ended(_POLL):
        if watch:
            watch.watcher(what, 0, 0)
            has_reported = True
    if watch and has_reported:
        watch.watcher(*watch.latest)


def awaited(what: str, arrays: T) -> T:
    """A tree of arrays, once they are computed. If the wait is stopped, the device goes on."""
    pending = [x for x in jax.tree.leaves(arrays) if hasattr(x, "is_ready")]
    start = time.monotonic()

    def has_ended(timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while pending and (now := time.monotonic()) < deadline:
            if pending[-1].is_ready():
                pending.pop()
            else:
                time.sleep(min((now - start) / 32, timeout))
        return not pending

    wait(what, has_ended)
    return arrays


def preview(make: Callable[[], Any]) -> None:
    """Offer the answer so far. `make` gives a `Document`, and is called only now and then."""
    if (watch := _watch.get()) and watch.previewer:
        watch.previewer(make)


def paced(show: Callable[[Any], None]) -> Previewer:
    """A previewer that shows nothing of quick work, and takes at most a twentieth of the time."""
    due = time.monotonic() + 0.5

    def offer(make: Callable[[], Any]) -> None:
        nonlocal due
        if (start := time.monotonic()) > due:
            show(make())
            due = start + max(1.0, 20 * (time.monotonic() - start))

    return offer


def _compile_waiter() -> patches.Waiter | None:
    return (lambda has_ended: wait("Compiling", has_ended)) if _watch.get() else None


@contextlib.contextmanager
def watching(watcher: Watcher, previewer: Previewer | None = None) -> Iterator[None]:
    token = _watch.set(_Watch(watcher, previewer))
    try:
        with patches.compiles_aside.applied(_compile_waiter):
            yield
    finally:
        _watch.reset(token)


@contextlib.contextmanager
def uncancelled() -> Iterator[None]:
    """Put off a Cancel, for work that it would spoil, such as a step of the user's generator."""
    if (watch := _watch.get()) is None:
        yield
        return

    def watcher(what: str, done: int, total: int) -> None:
        with contextlib.suppress(Cancelled):
            watch.watcher(what, done, total)

    token = _watch.set(dataclasses.replace(watch, watcher=watcher))
    try:
        yield
    except KeyboardInterrupt:
        watch.latest = USER_CODE, 0, 0
        raise
    finally:
        _watch.reset(token)


class _Output:
    """A place in a cell's output. It is made by the first thing that it shows."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle, self._is_made = DisplayHandle(), False

    def show(self, view: object, raw: bool = False) -> None:
        (self._handle.update if self._is_made else self._handle.display)(view, raw=raw)
        self._is_made = True

    def write(self, text: str) -> None:
        if text or self._is_made:
            self.show({"text/plain": text}, raw=True)


class _TerminalLine:
    def __init__(self) -> None:
        self._width = 0

    def write(self, text: str) -> None:
        if text or self._width:
            print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(text)


class _Status:
    """The latest report, with the time so far."""

    def __init__(self) -> None:
        self._start, self._latest = time.monotonic(), ("Working", 0, 0)

    def __str__(self) -> str:
        what, done, total = self._latest
        text = f"{what}: {done:,} of {total:,}" if total else f"{what}…"
        return f"{text} ({time.monotonic() - self._start:.0f} s)"


class _LoggedStatus(_Status):
    """For standard error that is a file: a whole line every ten seconds."""

    _lines = 0

    def report(self, what: str, done: int, total: int) -> None:
        self._latest = what, done, total
        if (due := int(time.monotonic() - self._start) // 10) > self._lines:
            self._lines = due
            print(self, file=sys.stderr, flush=True)


class _LiveStatus(_Status):
    """A thread keeps it up, since the work reports nothing while it traces or runs user code."""

    def __init__(self, line: _Output | _TerminalLine) -> None:
        super().__init__()
        self._line, self._lock, self._has_ended = line, threading.Lock(), threading.Event()

    def report(self, what: str, done: int, total: int) -> None:
        self._latest = what, done, total
        if self._is_hidden():
            with self._lock:
                self._line.write("")

    def _is_hidden(self) -> bool:
        shares_line = isinstance(self._line, _TerminalLine) and self._latest[0] == USER_CODE
        return shares_line or self._has_ended.is_set()

    def _redraw(self) -> None:
        pause = _PATIENCE
        while not self._has_ended.wait(pause):
            pause = _PATIENCE / 4
            with self._lock:
                if not self._is_hidden():
                    self._line.write(str(self))

    @contextlib.contextmanager
    def kept_up(self) -> Iterator[None]:
        context = contextvars.copy_context()  # It tells ipykernel the cell.
        try:
            threading.Thread(target=context.run, args=(self._redraw,), daemon=True).start()
            yield
        finally:
            self._has_ended.set()
            with self._lock:
                self._line.write("")


@contextlib.contextmanager
def _short_traceback() -> Iterator[None]:
    """IPython takes seconds to print our frames, and only the user's own are of interest."""
    try:
        yield
    except KeyboardInterrupt:
        if (watch := _watch.get()) and watch.latest[0] == USER_CODE:
            raise
        raise KeyboardInterrupt from None


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Unless someone is watching, show the progress of what takes over a second, on one line."""
    if _watch.get():
        yield
    elif _in_notebook():
        status, previews = _LiveStatus(_Output()), _Output()
        with status.kept_up(), watching(status.report, paced(previews.show)), _short_traceback():
            yield
        previews.write("")  # The last one stays if the work is interrupted.
    elif sys.stderr.isatty():
        status = _LiveStatus(_TerminalLine())
        with status.kept_up(), watching(status.report):
            yield
    else:
        with watching(_LoggedStatus().report):
            yield
