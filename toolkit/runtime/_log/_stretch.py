"""A stretch: consecutive entries, with all that it takes to run them again."""

from __future__ import annotations

import array
import itertools
import operator
import time
from collections.abc import MutableSequence, Sequence
from typing import Any

from ._entries import Code, Entry, Wiring
from ._store import Kept

BYTES_PER_FED = 16  # A pointer, and a share of a Python number.


class Stretch:
    """Its `checkpoint` has what its entries read of earlier stretches' results.

    So nobody needs to know what a loop's state is. To take a checkpoint is to begin a stretch.
    """

    def __init__(self, first: int) -> None:
        self.first = first  # The number of its first entry.
        self.wirings: list[Wiring] = []
        self.sources: MutableSequence[int] = []  # Of all its entries, end to end.
        self.fed: list[Any] | None = []  # Likewise. None once it has been let go.
        self.reads = array.array("q")  # For each read by Python: a position, then an address.
        self.checkpoint: dict[int, Kept] = {}  # By address.
        self.held: set[Kept] = set()  # All that it was fed, and its checkpoint.
        self.codes: set[Code] = set()
        self.began = time.perf_counter()
        self.seconds = 0.0  # How long it took, once it is finished.
        self.interest: float | None = None  # Why it should outlast others, once that is known.
        self.bad_arrays: int | None = None  # In its checkpoint.
        self.verified = False  # Whether a replay has been compared with the next checkpoint.
        self.doubt: str | None = None  # How a replay of it differed from the run.
        self.forget_offsets()

    @property
    def end(self) -> int:
        return self.first + len(self.wirings)

    @property
    def nbytes(self) -> int:
        """Of its own lists."""
        numbers = len(self.wirings) + len(self.sources) + len(self.reads)
        return 8 * numbers + BYTES_PER_FED * len(self.fed or ())

    @property
    def is_whole(self) -> bool:
        return self.fed is not None and not any(kept.lost for kept in self.held)

    def forget_offsets(self) -> None:
        self._sources_at, self._fed_at = array.array("I", [0]), array.array("I", [0])

    def _find_offsets(self) -> None:
        for offsets, size in (self._sources_at, "sources"), (self._fed_at, "fed"):
            sizes = map(operator.attrgetter(size), self.wirings[len(offsets) - 1 :])
            offsets[-1:] = array.array("I", itertools.accumulate(sizes, initial=offsets[-1]))

    def part(self, start: int, end: int) -> tuple[list[Wiring], Sequence[int]]:
        """The wirings and the sources of its entries whose numbers are in a range."""
        low, high = max(start - self.first, 0), min(end, self.end) - self.first
        if high >= len(self._fed_at):
            self._find_offsets()
        return self.wirings[low:high], self.sources[self._sources_at[low] : self._sources_at[high]]

    def entry(self, number: int) -> Entry:
        at = number - self.first
        if at + 1 >= len(self._fed_at):
            self._find_offsets()
        wiring, source, fed = self.wirings[at], self._sources_at[at], self._fed_at[at]
        values = None if self.fed is None else self.fed[fed : fed + wiring.fed]
        return Entry(number, wiring, self.sources[source : source + wiring.sources], values)

    def finish(self) -> None:
        self.seconds = time.perf_counter() - self.began
        for kept in self.held:
            kept.readers += 1
        for code in self.codes:
            code.readers += 1
