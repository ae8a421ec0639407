"""Long work reports how far it is, and whoever watches it can stop it there."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

Watcher = Callable[[str, int, int], None]

Previewer = Callable[[Callable[[], Any]], None]  # It calls what it is given if it wants a view.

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


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Unless someone is watching, show the progress of what takes over a second, on one line."""
    if _watcher.get():
        yield
        return
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules  # A file gets few whole lines.
    due, width = time.monotonic() + (1 if is_live else 10), 0

    def show(what: str, done: int, total: int) -> None:
        nonlocal due, width
        if (now := time.monotonic()) > due:
            text = f"{what}: {done:,} of {total:,}" if total else f"{what}…"
            due, width = now + (0.25 if is_live else 10), max(width, len(text)) * is_live
            print(text.ljust(width), end="\r" if is_live else "\n", file=sys.stderr, flush=True)

    try:
        with _in_cell() as previewer, watching(show, previewer):
            yield
    finally:
        if width:
            print(" " * width, end="\r", file=sys.stderr, flush=True)
