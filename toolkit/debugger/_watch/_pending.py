"""The watched calls that have been launched, and whose tests have not been read yet."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time

import jax
import numpy as np

from ..._compat import PyTree, Value
from ..._values import BadCount, count_bad, count_bad_of_each, is_deleted, launch_checksums, reading
from ...graph import Missing
from ...replay import Recording
from .._debugger import Debugger
from ._watched_call import Outcome

_MOST_BYTES = 256 << 20  # That several calls may hold between them.
_BRIEF = 0.005  # Seconds. On a CPU, running ahead of so short a step would gain next to nothing.
_DONATED = Missing("a later call donated or deleted it.")


class PendingCall:
    def __init__(self, step: int, outcome: Outcome) -> None:
        self.step, self._detach = step, outcome.detach
        self.nbytes = 0  # About what it keeps alive, once the caller has gone on.
        self._leaves, self._recording = outcome.leaves, outcome.recording
        sums = outcome.sums
        self._sums: list[Value] = launch_checksums(self._leaves) if sums is None else [sums]
        self._is_bad_on_host = outcome.sums is None and any(
            count_bad(x) for x in self._leaves if not isinstance(x, jax.Array)
        )

    def detach(self, arguments: PyTree) -> bool:
        """Prepare to outlast the call's arguments. False if it cannot."""
        arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array | np.ndarray))
        self.nbytes = sum(x.size * x.dtype.itemsize for x in arrays)
        return self._detach()

    def is_ready(self) -> bool:
        return self._is_bad_on_host or all(sums.is_ready() for sums in self._sums)

    def is_brief(self) -> bool:
        """Whether it ends at once, where the host and the device share their cores."""
        deadline = time.perf_counter() + _BRIEF * (jax.default_backend() == "cpu")
        while not self.is_ready() and time.perf_counter() < deadline:
            time.sleep(0)
        return self.is_ready()

    def may_be_bad(self) -> bool:
        """It waits for the call. Large finite results may be suspected too."""
        with jax.transfer_guard_device_to_host("allow"):
            return self._is_bad_on_host or not all(np.isfinite(x).all() for x in self._sums)

    def bad_results(self) -> dict[int, BadCount]:
        """The counts of the results that hold NaN or inf, by position."""
        values = self._leaves
        if any(map(is_deleted, values)):
            with reading():
                again = self.debugger.replay.results()
            values = [y if is_deleted(x) else x for x, y in zip(values, again, strict=True)]
        return {slot: count for slot, count in enumerate(count_bad_of_each(values)) if count}

    @functools.cached_property
    def debugger(self) -> Debugger:
        recording: Recording = self._recording()
        graph = dataclasses.replace(recording.graph, arguments=_live(recording.graph.arguments))
        return Debugger(Recording(graph, _live(recording.results), self.step))


def _live(values: tuple[Value, ...] | None) -> tuple[Value, ...]:
    return tuple(_DONATED if is_deleted(x) else x for x in values or ())


class PendingCalls(collections.deque[PendingCall]):
    """Oldest first."""

    def is_due(self, ahead: int) -> bool:
        """Whether the oldest is ready, or the host is as far ahead as it may be."""
        if len(self) > ahead or self[0].is_ready():
            return True
        if len(self) > 1:
            return sum(call.nbytes for call in self) > _MOST_BYTES
        return self[0].nbytes > _MOST_BYTES and not _has_room(self[0].nbytes)


def _has_room(nbytes: int) -> bool:
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0) > 2 * nbytes
