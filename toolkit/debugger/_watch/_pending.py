"""The watched calls that have been launched, and whose tests have not been read yet."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
from collections.abc import Sequence

import jax
import numpy as np

from ..._compat import PyTree, Value
from ..._values import BadCount, count_bad_of_each, is_deleted, reading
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
        self.sums = outcome.sums

    def detach(self, arguments: PyTree) -> bool:
        """Prepare to outlast the call's arguments. False if it cannot."""
        arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array | np.ndarray))
        self.nbytes = sum(x.size * x.dtype.itemsize for x in arrays)
        return self._detach()

    def is_brief(self) -> bool:
        """Whether it ends at once, where the host and the device share their cores."""
        deadline = time.perf_counter() + _BRIEF * (jax.default_backend() == "cpu")
        while not self.sums.is_ready() and time.perf_counter() < deadline:
            time.sleep(0)
        return self.sums.is_ready()

    def bad_results(self, suspects: Sequence[int]) -> dict[int, BadCount]:
        """The counts of those of some results that hold NaN or inf, by position."""
        values = self._leaves
        if any(is_deleted(values[slot]) for slot in suspects):
            with reading():
                again = self.debugger.replay.results()
            values = [y if is_deleted(x) else x for x, y in zip(values, again, strict=True)]
        counts = count_bad_of_each(values, suspects)
        return {slot: count for slot, count in enumerate(counts) if count}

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
        if len(self) > ahead or self[0].sums.is_ready():
            return True
        if len(self) > 1:
            return sum(call.nbytes for call in self) > _MOST_BYTES
        return self[0].nbytes > _MOST_BYTES and not _has_room(self[0].nbytes)


def _has_room(nbytes: int) -> bool:
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0) > 2 * nbytes
