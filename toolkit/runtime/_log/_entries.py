"""What the step log writes down for a segment that has run.

Most of it is the same from one step to the next, and is shared. A `Code` is the instructions and
where they came from. A `Wiring` says which of their inputs are fed, and which come from other
entries. So an entry itself is one wiring, the address of each entry that it reads, and what it was
fed.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..._compat import jaxprs
from ..._source import Holder
from .._instructions import Pattern, index_of, input_operand, is_scalar
from .._segment import SHIFT, Address, Derivative, Links, Segment, Shown

FIRST = 1 << 30  # The number of the first entry. It keeps addresses apart from any `id`.
FED, UNNEEDED = -1, -2  # Inputs that come from no entry. No held result needs the second.
MOST_SCALARS = 16  # That are logged for one entry.
_BYTES_PER_OP, _BYTES_PER_CODE = 100, 2000


class Back(NamedTuple):
    """An address, as its distance before the first of an entry's own."""

    distance: int


class Input(NamedTuple):
    """Stands for whatever one input of an entry was."""

    position: int


class Code:
    """A pattern as one place in the program ran it."""

    is_pending = False  # Whether it has yet to run.

    def __init__(self, segment: Segment, held: tuple[int, ...], notes: Sequence[Links]) -> None:
        self.pattern: Pattern = segment.pattern or Pattern(segment.pending.code)  # type: ignore[union-attr]
        self.held, self.notes = held, notes
        self.sites = segment.trail[::2]
        for site in set(self.sites):
            site.entry = segment.entry
        self.details = [_shared(detail, segment) for detail in segment.trail[1::2]]
        self.shown = [i for i, detail in enumerate(segment.trail[1::2]) if type(detail) is Shown]
        self.settings, self.places = segment.settings, segment.places
        self.carried, self.roots = segment.carried, segment.roots
        self.entry, self.unfused = segment.entry, segment.unfused
        self.program = segment.program and weakref.ref(segment.program)  # None: one at a time.
        types = {s: t for op, _, slots in self.pattern.instructions for s, t in zip(slots, op.outs)}
        numbers = [slot for slot in held if _is_number(types.get(slot))]
        self.scalars = sorted(numbers, key=lambda s: types[s].dtype.kind in "biu")[:MOST_SCALARS]
        self.wirings: dict[Hashable, Wiring] = {}
        self.derived: dict[Hashable, Any] = {}  # What the search for steps has worked out.
        self.readers = 0  # Finished stretches.
        self.key: Hashable = None
        self.nbytes = _BYTES_PER_CODE + _BYTES_PER_OP * len(self.sites) + segment.captured_bytes


def _is_number(aval: object) -> bool:
    is_array = type(aval) is jaxprs.ShapedArray and aval.size == 1
    return is_array and getattr(aval.dtype, "kind", "c") != "c"  # type: ignore[attr-defined]


def _shared(detail: object, segment: Segment) -> object:
    """What equal segments have in common of an instruction's detail."""
    if type(detail) is Derivative:
        return back_from(segment, detail.primal)
    return detail.context if type(detail) is Shown else detail


def back_from(segment: Segment, address: Address) -> Back | None:
    if isinstance(address, tuple):
        if not address[0].base:
            return None
        address = address[0].base + address[1]
    return Back(segment.base - address)


def names_key(segment: Segment) -> Hashable:
    """What tells apart the graphs of two segments that have one pattern and the same sites."""
    shared = [_shared(detail, segment) for detail in dict.fromkeys(segment.trail[1::2])]
    return tuple([getattr(detail, "name_stack", detail) for detail in shared])


def shared_notes(segment: Segment) -> list[Links]:
    """The tape's links, in terms that hold for every entry with this code."""
    inputs: dict[Hashable, Input] = {}
    for position, (value, link) in enumerate(zip(segment.inputs, segment.links)):
        inputs[link or id(value)] = Input(position)

    def shared(end: Any) -> Any:
        if isinstance(end, tuple):
            end = end[0].base and end[0].base + end[1]
        return inputs.get(end) or (Back(segment.base - end) if end >> SHIFT >= FIRST else end)

    return [
        Links(shared(loss), [(shared(a), shared(b)) for a, b in pairs])
        for loss, pairs in segment.notes
    ]


class Wiring:
    """Where the inputs of a code come from.

    Inputs that one entry made form a group, and an entry gives one address for each group. Input
    `i` lies `offsets[i]` slots after that of its group, `groups[i]`.
    """

    def __init__(
        self,
        code: Code,
        groups: tuple[int, ...],
        offsets: tuple[int, ...],
        holders: Sequence[Holder | None],
        scalars: int,
        stored: int,
    ) -> None:
        self.code, self.groups, self.offsets, self.holders = code, groups, offsets, holders
        self.sources = max((FED, *groups)) + 1
        # What an entry is fed: arrays, Python's numbers, `Shown` details, results from the host.
        arrays = groups.count(FED)
        self.scalars = slice(arrays, arrays + scalars)
        self.shown = slice(arrays + scalars, arrays + scalars + len(code.shown))
        self.stored = slice(self.shown.stop, self.shown.stop + stored)
        self.fed, self.has_stored_results = self.stored.stop, stored > 0
        self.nbytes = 500 + 40 * len(groups)
        self.derived: dict[Hashable, Any] = {}


class Entry(NamedTuple):
    """One segment that ran, as the log gives it back."""

    number: int
    wiring: Wiring
    sources: Sequence[int]
    fed: Sequence[Any] | None  # None once it has been let go.

    @property
    def code(self) -> Code:
        return self.wiring.code

    @property
    def base(self) -> int:
        """The address of its first result, and the position of its first instruction."""
        return self.number << SHIFT

    def links(self) -> list[int | None]:
        """The address of what made each input."""
        sources, wiring = self.sources, self.wiring
        return [sources[g] + at if g >= 0 else None for g, at in zip(wiring.groups, wiring.offsets)]

    def made_by(self, operand: int) -> int | None:
        """The address of the result that an operand is, if it is one."""
        if operand >= 0:
            return self.base + operand
        if is_scalar(operand) or (group := self.wiring.groups[index_of(operand)]) < 0:
            return None
        return self.sources[group] + self.wiring.offsets[index_of(operand)]

    def source_of(self, operand: int) -> object:
        """What any two operands share that are the same array: its address, or its `Kept`."""
        if (address := self.made_by(operand)) or is_scalar(operand) or not self.fed:
            return address
        groups, index = self.wiring.groups, index_of(operand)
        return self.fed[groups[:index].count(FED)] if groups[index] == FED else None

    def fed_inputs(self) -> dict[int, Any]:
        """The `Kept` of each input that was fed, by operand."""
        operands = (input_operand(i) for i, group in enumerate(self.wiring.groups) if group == FED)
        return dict(zip(operands, self.fed or ()))
