"""Long work reports how far it is, and whoever watches it can stop it there."""

from __future__ import annotations

import contextlib
import contextvars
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
