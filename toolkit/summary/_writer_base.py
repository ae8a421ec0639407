"""The part of `SummaryWriter` that does not depend on the kind of summary."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Concatenate, ParamSpec, Self, TypeVar

import jax
import numpy as np

from .._compat import PyTree, Value, callbacks
from .._compat.jaxprs import Tracer
from ..errors import ArgumentTypeError, StorageError, ToolkitError, UsageError
from ._events import RunEvents
from ._held_values import PLAIN, Array, Held, Reduce, Step, as_array, number_at_hand
from ._storage import Folder, Outbox, Queued, at_exit, flush_outboxes

_LOCAL_PERIOD, _BUCKET_PERIOD = 0.5, 2.0  # Seconds between writes.

Write = Callable[..., None]  # It takes the step, the time and the values, all on the host.
_Writer = TypeVar("_Writer", bound="BaseWriter")
_P = ParamSpec("_P")


class BaseWriter:
    """Opening, flushing and closing, and the way from a value to the disk."""

    staged = False  # Whether any writer has put a callback into compiled code.

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        all_processes: bool = False,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        """Open a run in a directory or bucket, by default a new one under `runs/`.

        `purge_step` hides what an earlier run there wrote from that step on. Under
        `jax.distributed` only process 0 writes, unless `all_processes` is set. `storage_options`
        go to the bucket's fsspec library. `max_queue` is ignored, and `flush_secs` can only
        shorten the time between writes.
        """
        place = (
            logdir
            or log_dir
            or f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        )
        if not isinstance(place, str | os.PathLike):
            raise ArgumentTypeError(f"`logdir` is a path or a URL, not {place!r:.60}.")
        self.logdir = os.fspath(place)
        not_first = jax.distributed.is_initialized() and not all_processes and jax.process_index()
        self._silent = not write_to_disk or bool(not_first)
        self._defaults: tuple[Step, float | None] = None, None
        self._runs: dict[str, RunEvents] = {}
        folder = Folder(self.logdir, storage_options or {})
        period = min(max(flush_secs, 0.05), _BUCKET_PERIOD if folder.bucket else _LOCAL_PERIOD)
        purge_step = None if purge_step is None else int(purge_step)
        self._outbox = Outbox(folder, filename_suffix, purge_step, period)
        _flush_at_exit()
        if not self._silent:
            self._outbox.open()

    def get_logdir(self) -> str:
        return self.logdir

    def flush(self) -> None:
        """Wait until all that was logged is on disk. Lazy values that are pending get computed."""
        _wait_for_callbacks()
        self._outbox.flush()

    def close(self) -> None:
        """Flush, and give up what cannot be written. Logging again opens a new file."""
        try:
            self.flush()
        except StorageError as error:
            raise StorageError(
                f"Cannot write summaries to {self.logdir}: {error.__cause__}. "
                "The writer is closed, and those since the last flush may be lost."
            ) from error.__cause__
        finally:
            self._outbox.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.logdir!r})"

    @contextlib.contextmanager
    def use_metadata(
        self, *, global_step: Step = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """Within the block, the step and time of summaries that give none."""
        before, self._defaults = self._defaults, (global_step, walltime)
        try:
            yield self
        finally:
            self._defaults = before

    def _run(self, path: str = "") -> RunEvents:
        if path not in self._runs:
            self._runs[path] = RunEvents(self._outbox, path)
        return self._runs[path]

    def _log_number(self, tag: str, value: object, step: Step, walltime: float | None) -> bool:
        """The fast path, for a number that can be read at once. False means that it is not one."""
        if type(step) is not int or self._silent or callbacks.is_staging():
            return False
        if (number := number_at_hand(value)) is None:
            return False
        if walltime is None:
            walltime = self._defaults[1] or time.time()
        self._outbox.put(Queued(tag, self._run().scalar, (tag, number, step, walltime)), True)
        return True

    def _log(
        self,
        tag: str,
        write: Write,
        arrays: Sequence[Array | None],
        step: Step,
        walltime: float | None,
        reduce: Reduce | None = None,
    ) -> None:
        """Have `write` called when `arrays` are ready, or each time that traced code runs."""
        step = _checked_step(self._defaults[0] if step is None else step)
        walltime = self._defaults[1] if walltime is None else walltime
        values = [callbacks.concrete(x) if isinstance(x, Tracer) else x for x in (step, *arrays)]
        if not (callbacks.is_staging() or any(isinstance(x, Tracer) for x in values)):
            self._queue(tag, write, values, walltime, reduce, in_callback=False)
            return
        if reduce:
            values[1:] = [_reduced(x, reduce) for x in values[1:]]
        leaves, tree = jax.tree.flatten(values)
        traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        known = [None if i in traced else np.array(leaf) for i, leaf in enumerate(leaves)]

        def receive(*received: Array) -> None:
            found = list(known)
            for i, value in zip(traced, received):
                found[i] = np.array(value)
            self._queue(
                tag, write, jax.tree.unflatten(tree, found), walltime, None, in_callback=True
            )

        BaseWriter.staged = True
        callbacks.send(receive, [leaves[i] for i in traced])

    def _queue(
        self,
        tag: str,
        write: Write,
        values: list[object],
        walltime: float | None,
        reduce: Reduce | None,
        in_callback: bool,
    ) -> None:
        nbytes = 0
        for i, value in enumerate(values):
            if type(value) not in PLAIN:
                nbytes += getattr(value, "size", 0) * 4
                values[i] = value if in_callback else Held(as_array(value, tag), reduce)
        values.insert(1, time.time() if walltime is None else walltime)
        # A silent process still computes all that the others do, as they may be waiting for it.
        held = [value for value in values if type(value) is Held]
        entry = Queued(tag, _ignore if self._silent else write, values, held, nbytes)
        self._outbox.put(entry, may_fail=not in_callback)


def batched(
    method: Callable[Concatenate[_Writer, _P], None],
) -> Callable[Concatenate[_Writer, _P], None]:
    """For a method that logs several summaries, so that a full disk costs none of them."""

    @functools.wraps(method)
    def wrapper(writer: _Writer, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        with writer._outbox.batch():
            method(writer, *args, **kwargs)

    return wrapper


def _ignore(*values: object) -> None:
    pass


def checked_tag(tag: object) -> str:
    if not isinstance(tag, str) or not tag:
        raise ArgumentTypeError(f"The first argument is a tag such as 'loss', not {tag!r:.60}.")
    return tag


def _checked_step(step: Step) -> int | Array | None:
    if step is None or type(step) is int:
        return step
    step = as_array(step, "The step")
    if step.size != 1:
        raise UsageError(f"The step is one integer, but has the shape {step.shape}.")
    return step.reshape(()) if step.ndim else step


def _reduced(array: Value, reduce: Reduce) -> PyTree:
    reduced = reduce(array) if isinstance(array, jax.Array) else None
    return array if reduced is None else reduced


def _wait_for_callbacks() -> None:
    if BaseWriter.staged:
        jax.effects_barrier()


def flush_all() -> None:
    """Flush every open writer."""
    _wait_for_callbacks()
    flush_outboxes()


@functools.cache
def _flush_at_exit() -> None:
    def flush() -> None:
        try:
            flush_all()
        except ToolkitError as error:
            print(f"toolkit: {error}", file=sys.stderr)

    at_exit(flush)
