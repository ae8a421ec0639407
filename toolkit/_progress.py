"""Long work reports how far it is, and whoever watches it can stop it there."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator

Watcher = Callable[[str, int, int], None]

_watcher = contextvars.ContextVar[Watcher | None]("watcher", default=None)


class Cancelled(BaseException):
    """Raised by a watcher. Like `KeyboardInterrupt`, it is no error for the work to handle."""


def report(what: str, done: int = 0, total: int = 0) -> None:
    """Say that `done` of `total` parts are finished. Call it only where it is safe to stop."""
    if watcher := _watcher.get():
        watcher(what, done, total)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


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
        with watching(show):
            yield
    finally:
        if width:
            print(" " * width, end="\r", file=sys.stderr, flush=True)
