"""What was logged and is not yet on disk, and the thread that gets it there."""

from __future__ import annotations

import atexit
import collections
import concurrent.futures.thread  # noqa: F401  (Its exit hook must run after ours.)
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._compat import callbacks
from ...errors import ExecutionError, StorageError, ToolkitError
from .._held_values import Held
from ._event_files import EventFile, Folder

_MOST_WEIGHT = 64 << 20  # Roughly, bytes that may wait. Past that, whoever logs must help.
_ENTRY_WEIGHT = 16 << 10
# Recording takes microseconds, so a segment that is pending for this long is waiting on the host.
_MOST_PENDING_SECONDS = 1.0

_outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()


class _BatchState(threading.local):
    is_open = False


_batch = _BatchState()


class Queued(NamedTuple):
    """`write(*values)` is called once all `values` are ready, in order for each `tag`."""

    tag: str
    write: Callable[..., None]
    values: Sequence[object]
    held: Sequence[Held] = ()  # Those of the values that may not be ready.
    nbytes: int = 0


class Outbox:
    """One writer's queue of entries, and its event files."""

    def __init__(self, folder: Folder, suffix: str, purge_step: int | None, period: float) -> None:
        self.folder, self._suffix = folder, suffix
        self._purge_step, self._period = purge_step, period
        self.reset()
        _outboxes.add(self)

    def reset(self) -> None:
        self._entries: collections.deque[Queued] = collections.deque()
        self._files: dict[str, EventFile] = {}
        self._lock = threading.RLock()  # Its holder never waits for a device.
        self._running = threading.Lock()  # Held for as long as the thread lives.
        self._weight = 0
        self._stuck = False  # The last attempt to write failed.
        self._dropped: ToolkitError | None = None  # Why an entry could not be written.

    def open(self) -> None:
        """Make the first file, so that a bad directory fails before any work is done."""
        try:
            self.file().push(sync=False)
        except StorageError as error:
            self.discard()
            raise StorageError(
                f"Cannot write summaries to {self.folder.logdir}: {error.__cause__}. "
                "Choose another directory, or check its space and permissions."
            ) from error.__cause__

    def file(self, run: str = "") -> EventFile:
        if run not in self._files:
            self._files[run] = EventFile(self.folder, run, self._suffix, self._purge_step)
        return self._files[run]

    def put(self, entry: Queued, may_fail: bool) -> None:
        """Queue an entry. With `may_fail`, raise the error of an earlier write.

        A callback must not fail, as that would cost the user the program's results.
        """
        self._entries.append(entry)
        self._weight += _ENTRY_WEIGHT + entry.nbytes
        if self._running.acquire(blocking=False):
            self._start()
        if may_fail and (self._stuck or self._dropped):
            self._check()
        if self._weight > _MOST_WEIGHT:
            with contextlib.suppress(StorageError):
                self._drain(sync=False)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Raise the error of an earlier write only once all of this block's entries are queued."""
        outer, _batch.is_open = _batch.is_open, True
        try:
            yield
        finally:
            _batch.is_open = outer
        if (self._stuck or self._dropped) and not callbacks.is_staging():
            self._check()

    def _check(self) -> None:
        if not _batch.is_open:
            self._drain(sync=False)
            self._raise_dropped()

    def flush(self) -> None:
        """Compute and write all that was logged."""
        with self._lock:
            entries = list(self._entries)
        try:
            self._wait(entries)
        finally:
            self._drain(sync=True)
        self._raise_dropped()

    def _wait(self, entries: list[Queued]) -> None:
        for entry in entries:
            try:
                for held in entry.held:
                    held.wait()
            except Exception as error:  # The program that computes it failed.
                self._drop(entry, error)
                with self._lock:
                    for position, other in enumerate(list(self._entries)):
                        if other is entry:
                            del self._entries[position]

    def _drain(self, sync: bool) -> None:
        """Write what is ready."""
        with self._lock:
            self._weight, kept, blocked = 0, list[Queued](), set[str]()
            try:
                for _ in range(len(self._entries)):
                    kept.append(entry := self._entries.popleft())
                    if entry.tag not in blocked and self._write(entry):
                        kept.pop()
                    else:
                        blocked.add(entry.tag)
                for file in list(self._files.values()):
                    file.push(sync)
                self._stuck = False
            except StorageError:
                self._stuck = True
                raise
            finally:
                self._entries.extendleft(reversed(kept))

    def _write(self, entry: Queued) -> bool:
        try:
            if not entry.held:
                entry.write(*entry.values)
            elif all(held.is_ready() for held in entry.held):
                entry.write(*[x.read() if type(x) is Held else x for x in entry.values])
            else:
                return False
        except StorageError:
            raise
        except Exception as error:  # One bad entry must not cost the others.
            self._drop(entry, error)
        return True

    def _drop(self, entry: Queued, error: Exception) -> None:
        self._dropped = ExecutionError(f"The summary {entry.tag!r} was not written: {error}")
        self._dropped.__cause__ = error

    def _raise_dropped(self) -> None:
        error, self._dropped = self._dropped, None
        if error:
            raise error

    def _start(self) -> None:
        if threading.main_thread().is_alive():  # Later on, the hook at exit does the work.
            threading.Thread(target=self._run, name="toolkit summaries", daemon=True).start()

    def _run(self) -> None:
        """Drain until nothing is left. Meanwhile the thread keeps a forgotten writer alive."""
        while True:
            time.sleep(self._period)
            self._launch_overdue()
            with contextlib.suppress(StorageError):  # The user's next call raises it.
                self._drain(sync=False)
            if not self._entries and not self._stuck:
                self._running.release()
                if not (self._entries and self._running.acquire(blocking=False)):
                    return

    def _launch_overdue(self) -> None:
        """Lazy mode may put a value off for minutes, and a kill in that time would lose it."""
        with self._lock:
            entries = list(self._entries)
        due = time.monotonic() - _MOST_PENDING_SECONDS
        for entry in entries:
            for held in entry.held:
                held.launch_if_older(due)

    def discard(self) -> None:
        """Give up on what could not be written."""
        with self._lock:
            self._entries.clear()
            self._files.clear()
            self._stuck, self._purge_step = False, None


def flush_outboxes() -> None:
    """Flush every writer, and then raise the first error."""
    errors = []
    for outbox in list(_outboxes):
        try:
            outbox.flush()
        except ToolkitError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _after_fork() -> None:
    for outbox in _outboxes:  # What waits is the parent's to write, in the parent's files.
        outbox.reset()
        outbox.discard()


def at_exit(flush: Callable[[], None]) -> None:
    # Unlike `atexit`, this hook also runs in the children of `multiprocessing`, and at a time when
    # the thread pools of bucket libraries still take work.
    if threading.main_thread().is_alive():
        threading._register_atexit(flush)  # type: ignore[attr-defined]
    atexit.register(flush)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
