"""A segment: the operations between two cuts, as the rest of lazy mode reads them.

It is made when its first operation is recorded. Until it is launched, a `PendingSegment` writes to
it. Then it becomes an entry of the step log, and lets go of all but its address there.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._compat import Aval, Jaxpr, Params, Primitive, Value, config, tracing
from .._source import Holder
from ._call_sites import CallSite
from ._instructions import Instruction, Pattern, Runnable, decode

# A result's address in the step log is its entry's number and its slot, as the bits of one integer.
SHIFT = 24
SLOT = (1 << SHIFT) - 1
# That or, for a result that is in no log, its segment and slot. Any other array goes by its `id`.
Address: TypeAlias = "int | tuple[Segment, int]"


class Shown(NamedTuple):
    """The detail of an instruction that graphs show as something other than what ran."""

    context: object
    jaxpr: Callable[[], Jaxpr]
    has_numbers: bool = False  # Whether that jaxpr has this call's scalars written into it.


class Derivative(NamedTuple):
    """The detail of a VJP's or a JVP's instruction: the result that it differentiates."""

    primal: Address


class Links(NamedTuple):
    """What the tape found, by address: a loss, and pairs of a tensor and its cotangent."""

    loss: Any
    pairs: list[tuple[Any, Any]]


class Root(NamedTuple):
    """Marks the first instruction under a `grad` that reads one of its arguments."""

    operand: int
    avals: tuple[Aval, ...]  # Of all those arguments.


class Owner(Protocol):
    """What a segment's readers know of the session that recorded it."""

    entry: CallSite  # Where lazy mode was entered.
    private: bool  # It records one call for the debugger.
    token: object  # Stands for it, without keeping it alive.

    def read(self) -> None: ...
    def launch_overdue(self) -> None: ...


class Buffer(Protocol):
    """What they know of a `PendingSegment`."""

    code: list[Any]
    direct: str | None
    waiting: list[tuple[Any, Callable[[Value], None]]]


class Segment:
    """Instructions, where each came from, and their inputs."""

    pending: Buffer | None = None
    pattern: Pattern | None = None  # Set when it is launched.
    program: Runnable | None = None  # What ran it, unless its operations ran one at a time.
    unfused: tuple[Primitive, Params] | None = None  # The call that it is, if that ran as it is.
    is_pending = False  # For a graph: whether it has yet to run.
    is_partial = False  # Whether it was cut from a loop that goes on, only for its length.
    captured_bytes = 0  # That its pattern keeps alive.
    base = 0  # The address of its first result, once it is in the step log.
    # For each result that failed, by slot: the message and the cause.
    errors: Mapping[int, tuple[str, Exception]] = MappingProxyType({})
    held: Sequence[int] = ()  # For a graph: the slots of the results that the program kept.
    stored: Sequence[Value] | None = None  # Results that a replay cannot produce.

    def __init__(self, session: Owner, settings: config.Settings, start: int) -> None:
        self.session, self.entry, self.settings = session, session.entry, settings
        self.start = start  # How many operations its session had recorded before.
        self.began = time.perf_counter()
        self.size = 0
        self.trail: list[Any] = []  # For each instruction its site, and then its detail.
        self.scalars: list[Value] = []
        self.inputs: list[Value] = []
        self.links: list[Address | None] = []  # What made each input.
        self.holders: list[Holder | None] = []  # The variable that held each input.
        self.carried: dict[int, Holder] = {}  # That of a result, when a later turn in it began.
        self.places: dict[int, tracing.Devices] = {}  # Of the committed operands.
        self.notes: list[Links] = []
        self.reads: list[tuple[int, Address]] = []  # What Python read, after so many instructions.
        self.roots: dict[int, Root] = {}  # By the position of the instruction.

    @property
    def instructions(self) -> Sequence[Instruction]:
        if self.pattern:
            return self.pattern.instructions
        return decode(self.pending.code) if self.pending else ()

    def address(self, slot: int) -> Address:
        return self.base + slot if self.base else (self, slot)

    def release(self) -> None:
        """Let go of everything. A pattern too can hold arrays, which a jitted function captured."""
        self.pattern = self.stored = self.program = self.unfused = None
        self.inputs, self.links, self.holders, self.trail = [], [], [], []
        self.scalars, self.notes, self.reads = [], [], []
