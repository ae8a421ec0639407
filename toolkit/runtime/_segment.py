"""A segment: the operations between two cuts, as the rest of lazy mode reads them.

It is made when its first operation is recorded. Until it is launched, a `PendingSegment` writes to
it. Afterwards history holds it, and in the end lets its arrays go.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._compat import Jaxpr, Value, config, tracing
from .._source import Holder
from .._values import BadCount
from ._call_sites import CallSite
from ._instructions import Instruction, Pattern, decode

Address: TypeAlias = "tuple[Segment, int]"  # A segment, and an operand of it.


class Shown(NamedTuple):
    """The detail of an instruction that graphs show as something other than what ran."""

    context: object
    jaxpr: Callable[[], Jaxpr]


class Derivative(NamedTuple):
    """The detail of an instruction of the backward pass: the result that it differentiates."""

    segment: Segment
    slot: int


class Links(NamedTuple):
    """What the tape found, by address or `id`: a loss, and pairs of a tensor and its cotangent."""

    loss: Address | int
    pairs: list[tuple[Address | int, Address | int]]


class Step:
    """A range of a session's operations."""

    __slots__ = ("end", "looped", "number", "segments", "site", "start")

    def __init__(
        self,
        number: int,
        start: int,
        end: int,
        looped: bool,
        site: CallSite | None,
        segments: list[Segment],
    ) -> None:
        self.number, self.start, self.end = number, start, end
        self.looped = looped  # Its history stops at its start.
        self.site = site  # Of the barrier that ended it.
        self.segments = segments


class Owner(Protocol):
    """What a segment's readers know of the session that recorded it."""

    entry: CallSite  # Where lazy mode was entered.
    budget: int
    private: bool  # It records one call for the debugger.
    token: object  # Stands for it, without keeping it alive.
    latest: Pattern | None  # Of the segment that it launched last.

    def current_step(self) -> Step: ...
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
    # For each result that failed, by slot: the message and the cause.
    errors: Mapping[int, tuple[str, Exception]] = MappingProxyType({})
    stored: Sequence[Value] | None = None  # Results that a replay cannot produce.
    kept = True  # False once history has let go of its inputs and its trail.
    health: list[BadCount] | None = None  # The flight recorder's counts for its inputs.
    cleared = False  # The flight recorder knows that nothing went bad here.

    def __init__(self, session: Owner, settings: config.Settings, start: int) -> None:
        self.session, self.settings = session, settings
        self.start = start  # How many operations its session had recorded before.
        self.began = time.perf_counter()
        self.size = 0
        self.trail: list[Any] = []  # For each instruction its site, and then its detail.
        self.scalars: list[Value] = []
        self.inputs: list[Value] = []  # Arrays while it is pending, and then history's holders.
        self.links: list[Address | None] = []  # What made each input.
        self.holders: list[Holder | None] = []  # The variable that held each input.
        self.carried: dict[int, Holder] = {}  # That of a result, when a later step in it began.
        self.places: dict[int, tracing.Devices] = {}  # Of the committed operands.
        self.notes: list[Links] = []
        self.steps: list[Step] = []

    @property
    def instructions(self) -> Sequence[Instruction]:
        if self.pattern:
            return self.pattern.instructions
        return decode(self.pending.code) if self.pending else ()

    def release(self) -> None:
        """Let go of everything. A pattern too can hold arrays, which a jitted function captured."""
        self.pattern = getattr(self.pattern, "token", self.pattern)
        self.kept, self.stored, self.health = False, None, None
        self.inputs, self.links, self.holders, self.trail = [], [], [], []
        self.scalars, self.notes, self.steps = [], [], []
