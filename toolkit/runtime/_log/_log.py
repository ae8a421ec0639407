"""The step log: every segment that has run, in order, with what it was fed."""

from __future__ import annotations

import array
import bisect
import contextlib
import itertools
import operator
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from ..._compat import Value, tracing
from .._call_sites import CallSite
from .._segment import SHIFT, Address, Segment, Shown
from ._entries import FED, FIRST, UNNEEDED, Code, Entry, Wiring, names_key, shared_notes
from ._scalars import Scalars
from ._store import BYTES_PER_SECOND, OVERHEAD, ArrayStore, Kept
from ._stretch import Stretch
from ._waypoints import Waypoints

CHECKPOINT_SHARE = 0.02  # Of the run's time.
SHORTEST_STRETCH = 0.25  # Seconds.
_IN_LOCKSTEP = 32  # Entries in a stretch, when all processes must replay the same ones.
_ALLOWANCE = 1 << 18  # Bytes of bookkeeping that are free, so that a tiny budget still has graphs.
_LARGE = 1 << 20  # Bytes that the user may soon drop, and that are looked at after each entry.
_BATCH = 32  # Arrays that are smaller than that are looked at this many at a time.

_first = operator.attrgetter("first")


class Log:
    """Callers hold the runtime's lock."""

    def __init__(self, trim: Callable[[Log, int], None]) -> None:
        """`trim(log, nbytes)` brings it within its budgets, with room for so many bytes more."""
        self._trim = trim
        self.store, self.scalars = ArrayStore(), Scalars()
        self.open = Stretch(FIRST)
        self.stretches = [self.open]
        self.codes: dict[Hashable, Code] = {}
        self.checkpoints: dict[int, Kept] = {}  # Of all stretches, by address.
        self.waypoints = Waypoints(self.store)
        self.barriers: dict[CallSite, array.array[int]] = {}  # The entry after each.
        self.own_bytes = 0  # Of the finished stretches' lists, the codes and the barriers.
        self.seconds = self.spill_seconds = 0.0  # Of the finished stretches, and of spilling.
        self.before_forgetting: Callable[[], None] = lambda: None
        self.wants_checkpoint = False  # Someone will soon need the next step, so one may cost more.
        self.due = 0.0  # When `tend` must be called, by the clock,
        self.room = 0  # or once the store has this many bytes.
        self._cost = 0.0  # The seconds that the open stretch's checkpoint has taken.
        self._taken_before = 0  # By the store, when that stretch began.

    @property
    def first(self) -> int:
        return self.stretches[0].first

    @property
    def end(self) -> int:
        return self.open.first + len(self.open.wirings)

    @property
    def nbytes(self) -> int:
        """In the host's memory."""
        return self.store.nbytes + max(self.bookkeeping - _ALLOWANCE, 0)

    @property
    def bookkeeping(self) -> int:
        """The bytes that are not arrays' elements."""
        return self.own_bytes + self.scalars.nbytes + self.open.nbytes + OVERHEAD * self.store.count

    @property
    def record_bytes(self) -> int:
        """The part of `nbytes` that stays when stretches are let go."""
        return max(self.own_bytes + self.scalars.nbytes - _ALLOWANCE, 0)

    @property
    def is_crowded(self) -> bool:
        """Whether it has too many arrays. Memory that spilled data frees cannot describe more."""
        return OVERHEAD * self.store.count > max(self.store.budgets.host // 4, 64 * _ALLOWANCE)

    def stretch_of(self, number: int) -> Stretch:
        if number >= self.open.first:
            return self.open
        return self.stretches[bisect.bisect(self.stretches, number, key=_first) - 1]

    def entry(self, number: int) -> Entry:
        return self.stretch_of(number).entry(number)

    def part(self, start: int, end: int) -> tuple[list[Wiring], array.array[int]]:
        """The wirings and the sources of the entries whose numbers are in a range."""
        wirings, sources = list[Wiring](), array.array("q")
        while start < end:
            stretch = self.stretch_of(start)
            more = stretch.part(start, end)
            wirings += more[0]
            sources.extend(more[1])
            start = stretch.end
        return wirings, sources

    def has(self, address: int | None) -> bool:
        return address is not None and self.first <= address >> SHIFT < self.end

    def take(
        self, values: Sequence[Value], links: Sequence[Any], needed: frozenset[int] | None
    ) -> list[Kept | int]:
        """Keep those inputs of a segment that a replay cannot compute.

        For each input it gives a `Kept` if it is fed, and else its address or `UNNEEDED`.
        """
        taken: list[Kept | int] = []
        start, known = self.open.first << SHIFT, self.first << SHIFT
        for i, (value, link) in enumerate(zip(values, links)):
            is_free = type(link) is int and link >= start
            if needed is not None and i not in needed and not is_free:
                taken.append(UNNEEDED)
            elif type(link) is not int or link < known:
                taken.append(kept := self.store.keep(value))
                self.open.held.add(kept)
            else:
                if link < start:
                    self.add_to_checkpoint(link, value)
                taken.append(link)
        return taken

    def add_to_checkpoint(self, address: int, value: Value) -> None:
        if address not in self.open.checkpoint:
            if (kept := self.checkpoints.get(address)) is None or kept.lost:
                kept = self.checkpoints[address] = self.store.keep_array(value)
            self.open.held.add(kept)
            self.open.checkpoint[address] = kept

    def append(
        self, segment: Segment, taken: Sequence[Kept | int], results: dict[int, Value]
    ) -> Wiring:
        """Add a segment that has been launched, with the `results` that are held, by slot."""
        segment.base = self.end << SHIFT
        try:
            code = self._code_of(segment, tuple(results))
        finally:
            segment.base = 0  # Until it is in the log, since an interrupt may come first.
        groups, offsets, sources = _grouped(taken)
        stored = [self.store.keep(x) for x in segment.stored or ()]
        wiring = self.wiring_of(code, groups, offsets, segment.holders, segment.scalars, stored)
        fed: list[Any] = [x for x in taken if type(x) is Kept]
        self.open.held.update(fed, stored)
        fed += segment.scalars
        if code.shown:
            fed += [detail for detail in segment.trail[1::2] if type(detail) is Shown]
        segment.base = self.write(wiring, sources, fed + stored)
        for at, made in segment.reads:
            self.note_read(segment.base + at, made)
        self.scalars.waiting += [
            (segment.base + slot, x) for slot in code.scalars if (x := results[slot]) is not None
        ]
        return wiring

    def write(self, wiring: Wiring, sources: list[int], fed: list[Any]) -> int:
        """Add an entry, and return its first address."""
        stretch: Any = self.open
        stretch.codes.add(wiring.code)
        base = stretch.first + len(stretch.wirings) << SHIFT
        # No call comes between these lines, so an interrupt cannot either.
        stretch.sources += sources
        stretch.fed += fed
        stretch.wirings += (wiring,)
        return base

    def _code_of(self, segment: Segment, held: tuple[int, ...]) -> Code:
        where = segment.settings, segment.entry, *segment.trail[::2], *segment.roots
        key: Any = segment.pattern, id(segment.program), held, where, names_key(segment)
        is_split = len(segment.notes) > len(segment.roots)
        notes = shared_notes(segment) if is_split else None
        if notes:  # A gradient that a cut split refers to other entries.
            key += (tuple((loss, *pairs) for loss, pairs in notes),)
        if (code := self.codes.get(key)) is None:
            code = Code(segment, held, notes or shared_notes(segment))
            self.open.codes.add(code)
            self.codes[key], code.key = code, key
            self.own_bytes += code.nbytes
            self.due = 0.0
        return code

    def wiring_of(
        self,
        code: Code,
        groups: tuple[int, ...],
        offsets: tuple[int, ...],
        holders: Sequence[Any],
        scalars: Sequence[object],
        stored: Sequence[object],
    ) -> Wiring:
        key = groups, offsets, len(scalars), len(stored), *map(id, holders)
        if (wiring := code.wirings.get(key)) is None:
            wiring = Wiring(code, groups, offsets, tuple(holders), len(scalars), len(stored))
            code.wirings[key] = wiring
            code.nbytes += wiring.nbytes
            self.own_bytes += wiring.nbytes
        return wiring

    @contextlib.contextmanager
    def with_pending(self, segments: Sequence[Segment]) -> Iterator[None]:
        """Show segments that are still being recorded as the log's last entries."""
        stretch: Any = self.open
        sizes = len(stretch.wirings), len(stretch.sources), len(stretch.fed)
        try:
            for segment in segments:
                taken = self.take(segment.inputs, segment.links, None)
                segment.base = self.end << SHIFT
                code = Code(segment, (), shared_notes(segment))
                code.is_pending = not (segment.pending and segment.pending.direct)
                groups, offsets, sources = _grouped(taken)
                wiring = Wiring(code, groups, offsets, segment.holders, len(segment.scalars), 0)
                fed = [x for x in taken if type(x) is Kept] + segment.scalars
                self.write(wiring, sources, fed + [x for x in segment.trail if type(x) is Shown])
                stretch.codes.discard(code)
            yield
        finally:
            if segments:
                del (
                    stretch.wirings[sizes[0] :],
                    stretch.sources[sizes[1] :],
                    stretch.fed[sizes[2] :],
                )
                stretch.forget_offsets()
            for segment in segments:
                segment.base = 0

    def note_barrier(self, site: CallSite) -> None:
        entries = self.barriers.setdefault(site, array.array("q"))
        if not entries or entries[-1] != self.end:
            entries.append(self.end)
            self.own_bytes += 8

    def note_read(self, position: int, made: Address) -> None:
        """Python had a result's value before the instruction at `position`. It needs no lock."""
        address = made if isinstance(made, int) else made[0].base + made[1]
        if self.has(address):
            self.open.reads.extend((position, address))

    def reads_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Each read that came before an instruction from `start` to `end`, with that position."""
        for stretch in self.stretches:
            if stretch.end >= start >> SHIFT and stretch.first <= end >> SHIFT:
                pairs = zip(stretch.reads[::2], stretch.reads[1::2])
                yield from (pair for pair in pairs if start < pair[0] < end)

    def block_around(self, position: int) -> tuple[int, int]:
        """The positions at which an instruction's `lazy()` block or cell began and ended."""
        ends = self.barriers.get(self.entry(position >> SHIFT).code.entry, ())
        at = bisect.bisect(ends, position >> SHIFT)
        return (ends[at - 1] if at else self.first) << SHIFT, [*ends[at : at + 1], self.end][
            0
        ] << SHIFT

    def tend(self, state_bytes: int | None) -> None:
        """Do what is due before an entry that reads `state_bytes` of earlier entries' results.

        With None, this is no place for a checkpoint.
        """
        store, now = self.store, time.perf_counter()
        if len(self.scalars.waiting) > self.scalars.due:
            self.scalars.read_ready()
        is_full = state_bytes is not None and self._is_full(now, state_bytes)
        if is_full or store.new_bytes > _LARGE or len(store.new) > _BATCH:
            self.sweep(everywhere=is_full)
        if is_full:
            self.begin_stretch()
        self.wants_checkpoint &= state_bytes is None
        if self.nbytes > store.budgets.host or self.is_crowded:
            self._trim(self, 0)
        spare = min(store.budgets.host - self.nbytes, store.budgets.host // 16)
        self.due, self.room = now + SHORTEST_STRETCH / 64, store.nbytes + spare // 2
        if store.new_bytes > _LARGE or tracing.is_distributed():
            self.due = 0.0

    def is_due(self) -> bool:
        """Whether `tend` may have something to do."""
        store = self.store
        return (
            time.perf_counter() > self.due
            or store.nbytes > self.room
            or store.new_bytes > _LARGE
            or len(self.scalars.waiting) > self.scalars.due
        )

    def _is_full(self, now: float, state_bytes: int) -> bool:
        """Whether another checkpoint costs little enough, or is needed to let old entries go."""
        if tracing.is_distributed():
            return len(self.open.wirings) >= _IN_LOCKSTEP
        if not self.open.wirings:
            self.open.began = now
            return False
        cost = max(self._cost, state_bytes / BYTES_PER_SECOND)
        shortest = max(SHORTEST_STRETCH, self.seconds / 1000)  # So there are never very many.
        share = CHECKPOINT_SHARE
        if self.wants_checkpoint:
            shortest, share = shortest / 16, 1 / 4
        if now - self.open.began > max(shortest, cost / share):
            return True
        store = self.store
        grown = store.taken - self._taken_before + self.open.nbytes - 2 * state_bytes
        return grown > max(state_bytes, store.budgets.host // 8 + store.file.nbytes // 8)

    def begin_stretch(self) -> None:
        finished, stretch = self.open, Stretch(self.end)
        if finished.wirings:
            finished.finish()
            self.stretches += (stretch,)  # No call comes between these, so no interrupt can.
            self.open = stretch
            finished.sources = array.array("q", finished.sources)
            self.own_bytes += finished.nbytes
            self.seconds += finished.seconds
            self._cost, self._taken_before = 0.0, self.store.taken

    def sweep(self, everywhere: bool) -> None:
        """Take off the devices what only the log holds."""
        self._move(self.store.orphans(everywhere))

    def rescue(self, arrays: Sequence[Value]) -> None:
        """Copy to the host those of `arrays` that are kept, since they are about to be deleted."""
        if on_device := self.store.on_device:
            self._move([on_device[key] for key in {*map(id, arrays)} if key in on_device])

    def _move(self, arrays: list[Kept]) -> None:
        if arrays:
            nbytes = sum(kept.nbytes for kept in arrays)
            if self.nbytes + nbytes > self.store.budgets.host:
                self._trim(self, nbytes)
                arrays = [kept for kept in arrays if kept.array is not None]
            seconds = self.store.move_to_host(arrays)
            if not set(arrays).isdisjoint(self.open.checkpoint.values()):
                self._cost += seconds

    def clear(self) -> None:
        """Let go of everything. Numbering goes on, so no old address means a new entry."""
        end, hook = self.end, self.before_forgetting
        self.store.file.close()
        Log.__init__(self, self._trim)
        self.open.first, self.before_forgetting = end, hook


def _grouped(taken: Sequence[Kept | int]) -> tuple[tuple[int, ...], tuple[int, ...], list[int]]:
    """The `groups` and `offsets` of a wiring, and the lowest address of each group."""
    lowest: dict[int, int] = {}
    for x in taken:
        if type(x) is int and x >= 0 and x < lowest.setdefault(x >> SHIFT, x):
            lowest[x >> SHIFT] = x
    order = dict(zip(lowest, itertools.count()))
    links = [x if type(x) is int else FED for x in taken]
    groups = tuple([x if x < 0 else order[x >> SHIFT] for x in links])
    return (
        groups,
        tuple([0 if x < 0 else x - lowest[x >> SHIFT] for x in links]),
        [*lowest.values()],
    )
