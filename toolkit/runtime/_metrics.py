"""Counters, and the reason for each cut and each compile."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from .._cache import Cache
from .._display import Document, Row, Table, Text
from ._call_sites import CallSite

MOST_ENTRIES = 256  # Places of cuts, and compiles, that are remembered. The totals count all.


class Cut(NamedTuple):
    """How often a segment ended at one line for one reason."""

    reason: str
    where: str
    times: int


class Compile(NamedTuple):
    """One fused segment, and how it differed from the nearest earlier one."""

    where: str
    ops: int
    seconds: float
    cause: str


class Totals:
    def __init__(self) -> None:
        self.compiles = self.executions = self.ops = 0
        self.recording_seconds = self.compiling_seconds = self.running_seconds = 0.0
        self.cuts = Cache[tuple[str, CallSite], int](MOST_ENTRIES)
        self.compiled: collections.deque[Compile] = collections.deque(maxlen=MOST_ENTRIES)

    def count_cut(self, reason: str, site: CallSite) -> None:
        cuts, key = self.cuts, (reason, site)
        if key in cuts:
            cuts[key] += 1
        else:
            cuts.put(key, 1)


@dataclasses.dataclass(frozen=True, repr=False)
class Metrics:
    """Lazy mode's running totals. Shown, it explains each cut and each compile."""

    compiles: int
    executions: int
    ops: int
    recording_seconds: float  # While a segment was open, so it includes the user's own Python.
    compiling_seconds: float
    running_seconds: float  # Launching programs, and waiting for them.
    cuts: tuple[Cut, ...]
    compiled: tuple[Compile, ...]

    def document(self, title: str = "Lazy mode") -> Document:
        blocks: list[Row | Table] = [
            Row(
                f"{self.ops:,} operations, {self.executions:,} executions, "
                f"{self.compiles:,} compiles"
            ),
            Row(
                f"{self.recording_seconds:.2f} s recording, {self.compiling_seconds:.2f} s "
                f"compiling, {self.running_seconds:.2f} s running"
            ),
        ]
        if self.cuts:
            rows = [(f"{cut.times:,}", cut.reason, cut.where) for cut in self.cuts]
            blocks += [Row(), Row(Text("Cuts", "strong")), Table(("Times", "Why", "Where"), rows)]
        if self.compiled:
            header = "Ops", "Time", "Why", "Cut at"
            cells = [(f"{c.ops:,}", f"{c.seconds:.2f} s", c.cause, c.where) for c in self.compiled]
            blocks += [Row(), Row(Text("Compiles", "strong")), Table(header, cells)]
        return Document(title, blocks)

    def __repr__(self) -> str:
        return str(self.document())

    def _repr_html_(self) -> str:
        return self.document()._repr_html_()
