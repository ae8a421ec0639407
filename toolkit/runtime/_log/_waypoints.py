"""Waypoints: checkpoints that a long replay leaves behind, near the step that it was asked for.

A large state has few checkpoints, and a question about one step leads to others about the steps
just before it. Each of those would replay most of the stretch again. So a replay saves its state
when a quarter of its way is left, and again at a sixteenth.

They take only room that history has to spare, and are the first thing that it lets go.
"""

from __future__ import annotations

from collections.abc import Mapping

import jax

from ..._compat import tracing
from ._store import BYTES_PER_SECOND, ArrayStore, Kept

_MOST = 4  # The least recently used goes.
_LEAST_GAIN = 4  # A waypoint must save this many times what it is expected to cost,
_LEAST_SECONDS = 0.25  # and so long in any case.


def stops(length: int) -> set[int]:
    """After how many of its entries a replay may leave one."""
    if tracing.is_distributed():  # Time decides, and all processes must run the same programs.
        return set()
    return {length - length // 4, length - length // 16} - {length}


class Waypoints:
    """Callers hold the runtime's lock."""

    def __init__(self, store: ArrayStore) -> None:
        self._store, self._saved = store, list[dict[int, Kept]]()

    def find(self, address: int) -> Kept | None:
        for i, saved in enumerate(self._saved):
            if (kept := saved.get(address)) and not kept.lost:
                self._saved.append(self._saved.pop(i))
                return kept
        return None

    def offer(self, arrays: Mapping[int, jax.Array], seconds: float, host_room: int) -> bool:
        """Save results that took so long to replay, if that is worth it and they fit."""
        nbytes = sum(x.size * x.dtype.itemsize for x in arrays.values())
        if seconds < max(_LEAST_SECONDS, _LEAST_GAIN * nbytes / BYTES_PER_SECOND):
            return False
        self.drop(keep=_MOST - 1)
        if 2 * nbytes > max(host_room, self._store.disk_room):
            return False
        self._saved.append(saved := {})
        for at, array in arrays.items():
            saved[at] = self._store.copy(array, to_disk=2 * nbytes > host_room)
        return True

    def drop(self, keep: int = 0) -> None:
        while len(self._saved) > keep:
            for kept in self._saved.pop(0).values():
                self._store.drop(kept)
