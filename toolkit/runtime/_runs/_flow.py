"""Following the flow of data backwards through the step log.

A position is an entry's first address plus the index of an instruction. Sets of slots and of inputs
are the bits of an integer. What a search finds in one code is remembered, so an entry that is like
an earlier one costs a few lookups, however many instructions it has.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator, Sequence

import numpy as np

from .._call_sites import CallSite
from .._instructions import Instruction, index_of, is_scalar
from .._log import Code, Entry, Log
from .._segment import SHIFT, SLOT
from ._events import StateEvent, event_at, positions_like

Explored = dict[int, int]  # By entry, the slots behind which a search is known to find nothing.
_MOST_REMEMBERED = 4096  # Searches in one code.


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


def _masks(operands: Sequence[int]) -> tuple[int, int]:
    """The slots and the inputs among some operands."""
    slots = inputs = 0
    for operand in operands:
        if operand >= 0:
            slots |= 1 << operand
        elif not is_scalar(operand):
            inputs |= 1 << index_of(operand)
    return slots, inputs


def _sweep(code: Code, slots: int, stops: Container[int]) -> tuple[list[int], int]:
    """The instructions behind `slots`, latest first and up to any of `stops`, and their inputs."""
    instructions, producers = code.pattern.instructions, code.pattern.producers
    found, inputs = [], 0
    while slots:
        found.append(at := producers[slots.bit_length() - 1])
        if at in stops:
            break
        more, read = _masks(instructions[at].operands)
        slots, inputs = slots & ((1 << instructions[at].slots.start) - 1) | more, inputs | read
    return found, inputs


class DataFlow:
    def __init__(self, log: Log) -> None:
        self.log = log

    def entry(self, position: int) -> Entry:
        return self.log.entry(position >> SHIFT)

    def code(self, position: int) -> Code:
        stretch = self.log.stretch_of(number := position >> SHIFT)
        return stretch.wirings[number - stretch.first].code

    def event(self, position: int) -> StateEvent:
        return event_at(self.code(position), position & SLOT)

    def site(self, position: int) -> CallSite:
        return self.code(position).sites[position & SLOT]

    def instruction(self, position: int) -> Instruction:
        return self.code(position).pattern.instructions[position & SLOT]

    def maker(self, address: int) -> int:
        """The position of the instruction that gave a result."""
        return address & ~SLOT | self.code(address).pattern.producers[address & SLOT]

    def spans(self, start: int, end: int) -> Iterator[tuple[int, Code, range]]:
        """The instructions from `start` up to `end`: each entry's first address, code and part."""
        for number in range(
            max(start >> SHIFT, self.log.first), min(end - 1 >> SHIFT, self.log.end - 1) + 1
        ):
            base, code = number << SHIFT, self.code(number << SHIFT)
            if span := range(max(start - base, 0), min(end - base, len(code.sites))):
                yield base, code, span

    def backwards(self, position: int) -> Iterator[tuple[int, CallSite]]:
        """Each instruction before `position`, latest first, with its site."""
        for number in range(position >> SHIFT, self.log.first - 1, -1):
            sites = self.code(base := number << SHIFT).sites
            for at in reversed(range(min(len(sites), position - base))):
                yield base + at, sites[at]

    def repeats(self, last: int, stride: int, floor: int) -> int:
        """How many stretches of `stride` positions, up to `last` and after `floor`, are alike.

        They have the same code, and each reads the one before it in the same way. Only powers of
        two are tried, from 8.
        """
        count, end, period = 0, (last >> SHIFT) + 1, stride >> SHIFT
        while not stride & SLOT and (trial := 2 * count or 8):
            if (start := end - trial * period) <= max(floor >> SHIFT, self.log.first):
                break
            wirings, sources = self.log.part(start, end)
            if wirings[period:] != wirings[:-period]:
                break
            shifts = np.diff(np.reshape(sources, (trial, -1)), axis=0)
            if (shifts != shifts[-1]).any() or not {*shifts[-1].tolist()} <= {0, stride}:
                break
            count = trial
        return count

    def events_after(self, position: int, like: StateEvent) -> Iterator[int]:
        for base, code, _ in self.spans(position & ~SLOT, self.log.end << SHIFT):
            for at in positions_like(code, like):
                if base + at > position:
                    yield base + at

    def latest_behind(
        self,
        position: int,
        operands: tuple[int, ...],
        wanted: StateEvent | int,
        floor: int = 0,
        explored: Explored | None = None,
    ) -> int | None:
        """The latest instruction that some `operands` of the one at `position` depend on.

        It must be like an event or, given a position, be that very one. Nothing before `floor` is
        looked at.
        """
        entry = self.entry(position)
        derived = entry.code.derived
        if (start := derived.get(key := (position & SLOT, operands))) is None:
            read = entry.code.pattern.instructions[position & SLOT].operands
            start = derived[key] = _masks([read[i] for i in operands if i < len(read)])
        slots, inputs = start
        needed: dict[int, int] = {}
        heap: list[int] = []
        lowest, visited = max(floor >> SHIFT, self.log.first), []
        while True:
            if slots:
                at, more = self._search(entry, slots, wanted)
                if at >= 0:
                    return found if (found := entry.base + at) >= floor else None
                inputs |= more
                visited.append((entry.number, slots))
            _add_sources(entry, inputs, lowest, needed, heap)
            if not heap:
                for number, slots in visited if explored is not None else ():
                    explored[number] = explored.get(number, 0) | slots  # type: ignore[index,union-attr]
                return None
            entry, inputs = self.log.entry(number := -heapq.heappop(heap)), 0
            slots = needed.pop(number) & ~(explored.get(number, 0) if explored else 0)

    def _search(self, entry: Entry, slots: int, wanted: StateEvent | int) -> tuple[int, int]:
        """The latest wanted instruction behind `slots`, or else -1 and the inputs behind them."""
        code, only = entry.code, -1
        if isinstance(wanted, int):
            only = wanted & SLOT if wanted >> SHIFT == entry.number else -1
        key = slots, only if isinstance(wanted, int) else wanted
        if (known := code.derived.get(key)) is None:
            stops = {only} if isinstance(wanted, int) else set(positions_like(code, wanted))
            found, inputs = _sweep(code, slots, stops)
            known = (found[-1], 0) if found[-1] in stops else (-1, inputs)
            if len(code.derived) < _MOST_REMEMBERED + 2 * len(code.sites):
                code.derived[key] = known
        return known

    def entries_behind(self, addresses: Sequence[int], floor: int) -> Iterator[int]:
        """The entries that some results depend on, latest first, back to the position `floor`."""
        needed: dict[int, int] = {}
        for address in addresses:
            needed[address >> SHIFT] = needed.get(address >> SHIFT, 0) | 1 << (address & SLOT)
        heap, lowest = sorted(-number for number in needed), max(floor >> SHIFT, self.log.first)
        while heap:
            entry = self.log.entry(-heapq.heappop(heap))
            found, inputs = _sweep(entry.code, needed.pop(entry.number), ())
            if entry.base + found[0] >= floor:
                yield entry.number
                _add_sources(entry, inputs, lowest, needed, heap)

    def feeding(self, positions: Sequence[int], floor: int) -> set[int]:
        """The instructions from `floor` on that those at `positions` depend on, with those."""
        found, todo = set(positions), list(positions)
        while todo:
            entry = self.entry(position := todo.pop())
            made = map(entry.made_by, entry.code.pattern.instructions[position & SLOT].operands)
            makers = {
                self.maker(at)
                for at in made
                if at and at >> SHIFT >= floor >> SHIFT and self.log.has(at)
            }
            todo += (new := {maker for maker in makers if maker >= floor} - found)
            found |= new
        return found

    def ancestors(self, position: int) -> Iterator[Sequence[int]]:
        """For each entry behind an instruction, latest first, the positions that it depends on.

        They begin with its own. An entry that only repeats what an earlier one gave, gives none.
        """
        needed = {position >> SHIFT: 1 << self.instruction(position).slots.start}
        heap, seen = [-(position >> SHIFT)], dict[tuple[Code, int], int]()
        while heap:
            entry = self.log.entry(-heapq.heappop(heap))
            if (key := (entry.code, needed.pop(entry.number))) in seen:
                yield ()
            else:
                found, seen[key] = _sweep(*key, ())
                yield [entry.base + at for at in found]
            _add_sources(entry, seen[key], self.log.first, needed, heap)


def _add_sources(
    entry: Entry, inputs: int, lowest: int, needed: dict[int, int], heap: list[int]
) -> None:
    """Note the slots behind some inputs as `needed`, with their entries on a heap, latest first."""
    wiring = entry.wiring
    if (groups := wiring.derived.get(inputs)) is None:
        offsets: dict[int, int] = {}
        for i in _bits(inputs):
            if (group := wiring.groups[i]) >= 0:
                offsets[group] = offsets.get(group, 0) | 1 << wiring.offsets[i]
        groups = wiring.derived[inputs] = list(offsets.items())
    for group, bits in groups:
        if (number := (source := entry.sources[group]) >> SHIFT) >= lowest:
            if number not in needed:
                heapq.heappush(heap, -number)
            needed[number] = needed.get(number, 0) | bits << (source & SLOT)
