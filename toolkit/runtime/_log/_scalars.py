"""The results that are single numbers, such as the loss, of every entry of the step log."""

from __future__ import annotations

import array
import bisect
from collections.abc import Sequence

import numpy as np

from ..._compat import Value
from ..._values import reading
from . import _bytes

BATCH = 64
_MOST_WAITING = 4096  # Past this, the host waits for the device.


class Scalars:
    """They are read in batches, some steps late, so that the host never waits for one."""

    def __init__(self) -> None:
        self.waiting: list[tuple[int, Value]] = []  # Each address and its array.
        self.due = BATCH  # How many may be waiting before `read_ready` is worth calling.
        self._addresses, self._values = array.array("q"), array.array("d")

    @property
    def nbytes(self) -> int:
        return 16 * len(self._addresses)

    def read_ready(self) -> None:
        """Read the older ones if they are computed, and start the transfer of the others."""
        count = len(self.waiting) - BATCH // 4
        last = self.waiting[count - 1][1]
        if count > _MOST_WAITING or last.is_deleted() or last.is_ready():
            self.read(count)
        self.due = len(self.waiting) + BATCH

    def read(self, count: int | None = None) -> None:
        """Read the first `count`, or all. One that was donated, or that failed, is left out."""
        if not (batch := self.waiting[:count]):
            return
        with reading():
            numbers = _bytes.read_numbers([x for _, x in batch])
        pairs = sorted([(at, n) for (at, _), n in zip(batch, numbers) if n is not None])
        addresses = array.array("q", [at for at, _ in pairs])
        values = array.array("d", [number for _, number in pairs])
        # No call comes between these lines, so an interrupt cannot either.
        self._addresses += addresses
        self._values += values
        del self.waiting[:count]

    def get(self, address: int) -> float | None:
        self.read()
        at = bisect.bisect_left(self._addresses, address)
        return self._values[at] if self._addresses[at : at + 1].tolist() == [address] else None

    def at(self, addresses: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the addresses have a logged number, and those numbers."""
        self.read()
        known, wanted = np.array(self._addresses, np.int64), np.asarray(addresses, np.int64)
        places = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        found = known[places] == wanted if len(known) else np.zeros(len(wanted), bool)
        return found, np.array(self._values)[places[found]]

    def between(self, start: int, end: int) -> tuple[Sequence[int], Sequence[float]]:
        """The addresses in a range that have been read so far, and their numbers."""
        part = slice(*(bisect.bisect_left(self._addresses, edge) for edge in (start, end)))
        return self._addresses[part], self._values[part]

    def forget_before(self, address: int) -> None:
        count = bisect.bisect_left(self._addresses, address)
        del self._addresses[:count], self._values[:count]
