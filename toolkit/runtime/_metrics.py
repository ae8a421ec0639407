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


class Recompile(NamedTuple):
    """A call for which JAX traced or compiled one of the program's jitted functions again."""

    function: str
    where: str
    seconds: float
    cause: str


class Unjitted(NamedTuple):
    """Code whose segment does not change, and that `jax.jit` would make much faster."""

    what: str
    where: str
    runs: int
    recording_seconds: float  # Of one run, as is the next.
    running_seconds: float

    def rows(self) -> list[Row]:
        return [
            Row(f"{self.what}, at {self.where}, has had the same segment {self.runs:,} times."),
            Row(
                f"Recording it takes {self.recording_seconds * 1e3:.2f} ms each time, and running "
                f"it {self.running_seconds * 1e3:.2f} ms. `jax.jit` would record it only once."
            ),
        ]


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
    recompiles: tuple[Recompile, ...]
    unjitted: tuple[Unjitted, ...]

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
        if self.recompiles:
            blocks += [Row(), Row(Text("Recompiles of jitted functions", "strong")), self._table()]
        if self.unjitted:
            blocks += [Row(), Row(Text("Faster with jax.jit", "strong"))]
            blocks += [row for code in self.unjitted for row in code.rows()]
        if self.cuts:
            rows = [(f"{cut.times:,}", cut.reason, cut.where) for cut in self.cuts]
            blocks += [Row(), Row(Text("Cuts", "strong")), Table(("Times", "Why", "Where"), rows)]
        if self.compiled:
            header = "Ops", "Time", "Why", "Cut at"
            cells = [(f"{c.ops:,}", f"{c.seconds:.2f} s", c.cause, c.where) for c in self.compiled]
            blocks += [Row(), Row(Text("Compiles", "strong")), Table(header, cells)]
        return Document(title, blocks)

    def _table(self) -> Table:
        """The recompiles of one function at one line share a row, and the costliest come first."""
        groups = collections.defaultdict[tuple[str, str], list[Recompile]](list)
        for recompile in self.recompiles:
            groups[recompile.function, recompile.where].append(recompile)
        lost = {key: sum(x.seconds for x in group) for key, group in groups.items()}
        rows = []
        for key in sorted(groups, key=lost.__getitem__, reverse=True):
            *earlier, latest = dict.fromkeys(x.cause for x in groups[key])
            causes = [*earlier[:2], *["…"] * (len(earlier) > 2), latest]
            rows.append((key[0], f"{len(groups[key]):,}", f"{lost[key]:.2f} s", causes[0], key[1]))
            rows += [("", "", "", cause, "") for cause in causes[1:]]
        return Table(("Function", "Times", "Lost", "Why", "Called at"), rows)

    def __repr__(self) -> str:
        return str(self.document())

    def _repr_html_(self) -> str:
        return self.document()._repr_html_()
