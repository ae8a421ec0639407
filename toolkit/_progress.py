"""Long work reports how far it is, and whoever watches it can stop it there."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

Watcher = Callable[[str, int, int], None]

Previewer = Callable[[Callable[[], Any]], None]  # It calls what it is given if it wants a view.

_PATIENCE = 1.0  # Seconds of work that need no sign of life.

_watcher = contextvars.ContextVar[Watcher | None]("watcher", default=None)
_previewer = contextvars.ContextVar[Previewer | None]("previewer", default=None)


class Cancelled(BaseException):
    """Raised by a watcher. Like `KeyboardInterrupt`, it is no error for the work to handle."""


def report(what: str, done: int = 0, total: int = 0) -> None:
    """Say that `done` of `total` parts are finished. Call it only where it is safe to stop."""
    if watcher := _watcher.get():
        watcher(what, done, total)


def preview(make: Callable[[], Any]) -> None:
    """Offer the answer so far. `make` gives a `Document`, and is called only now and then."""
    if previewer := _previewer.get():
        previewer(make)


def paced(show: Callable[[Any], None]) -> Previewer:
    """A previewer that shows nothing of quick work, and takes at most a twentieth of the time."""
    due = time.monotonic() + 0.5

    def offer(make: Callable[[], Any]) -> None:
        nonlocal due
        if (start := time.monotonic()) > due:
            show(make())
            due = start + max(1.0, 20 * (time.monotonic() - start))

    return offer


@contextlib.contextmanager
def watching(watcher: Watcher, previewer: Previewer | None = None) -> Iterator[None]:
    watched, previewed = _watcher.set(watcher), _previewer.set(previewer)
    try:
        yield
    finally:
        _watcher.reset(watched)
        _previewer.reset(previewed)


@contextlib.contextmanager
def _in_cell() -> Iterator[Previewer | None]:
    """Previews in a notebook's output. The last one stays if the work is interrupted."""
    if "ipykernel" not in sys.modules:
        yield None
        return
    from IPython.display import DisplayHandle

    handle, has_shown = DisplayHandle(), False

    def show(view: object) -> None:
        nonlocal has_shown
        (handle.update if has_shown else handle.display)(view)
        has_shown = True

    yield paced(show)
    if has_shown:
        handle.update({"text/plain": ""}, raw=True)


class _Line:
    """The latest report, on standard error. A file gets few whole lines."""

    def __init__(self) -> None:
        self.is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._start, self._width, self._latest = time.monotonic(), 0, ("Working", 0, 0)
        self._due = self._start + (_PATIENCE if self.is_live else 10)

    def report(self, what: str, done: int, total: int) -> None:
        self._latest = what, done, total
        if not self.is_live and time.monotonic() > self._due:
            self._due = time.monotonic() + 10
            print(self._text(), file=sys.stderr, flush=True)

    def _text(self) -> str:
        what, done, total = self._latest
        text = f"{what}: {done:,} of {total:,}" if total else f"{what}…"
        return f"{text} ({time.monotonic() - self._start:.0f} s)"

    def _redraw(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(max(self._due - time.monotonic(), _PATIENCE / 4)):
            self._width = max(self._width, len(text := self._text()))
            print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def kept_up(self) -> Iterator[None]:
        """A thread draws it, since the work reports nothing for as long as XLA compiles."""
        if not self.is_live:
            yield
            return
        has_ended, context = threading.Event(), contextvars.copy_context()  # It tells the cell.
        thread = threading.Thread(target=context.run, args=(self._redraw, has_ended), daemon=True)
        try:
            thread.start()
            yield
        finally:
            has_ended.set()
            if time.monotonic() > self._due - _PATIENCE / 4:  # It may be about to draw.
                thread.join()
            if self._width:
                print(" " * self._width, end="\r", file=sys.stderr, flush=True)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Unless someone is watching, show the progress of what takes over a second, on one line."""
    if _watcher.get():
        yield
        return
    line = _Line()
    with line.kept_up(), _in_cell() as previewer, watching(line.report, previewer):
        yield
