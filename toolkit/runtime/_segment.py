"""A trace between two cuts: first pending, then launched, and then part of history."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from .._compat import tracing
from .._source import Holder, Seen
from ..errors import ExecutionError
from . import _explain, _ops, _policy, _sites
from ._array import LazyArray
from ._metrics import TOTALS
from ._pattern import PATTERNS, Instruction, Pattern, decode
from ._pieces import program_for
from ._program import Failure, run_alone, run_each
from ._scalars import WrongGuess

if TYPE_CHECKING:
    from ._session import Session
    from ._steps import Step

_state, _set_trace, _EAGER = tracing.state, tracing.state.set_trace, tracing.eval_trace
_UNLESS_A_GUESS_WAS_WRONG = contextlib.suppress(WrongGuess)

MOST_ORPHANED_BYTES = 256 << 20  # Of the inputs that only a pending trace keeps alive.

LOCK = threading.RLock()  # Any thread may read, and so launch, another's pending work.


class Segment:
    """Instructions, where each came from, and their inputs."""

    pattern: Pattern | None = None  # Set when it is launched.
    errors: Any = frozenset()  # The message for each result that failed, by slot.
    stored: Sequence[Any] | None = None  # Results that a replay cannot produce.
    kept = True  # False once history has let go of its inputs and its trail.
    direct: str | None = None  # Why its operations run as they are recorded, if they do.
    # Under this trace and in this context, `_quick` may extend it.
    trace: Any = False
    context: Any = None
    unchecked_bytes = 0  # Of the inputs that came since `holds_too_much` last looked.
    health: Any = None
    cleared = False  # The flight recorder knows that nothing went bad here.

    def __init__(self, session: Session, settings: tuple[Any, ...], start: int, room: int) -> None:
        self.session, self.settings = session, settings
        self.room = room  # Past this size, each operation asks whether to cut.
        self.start = start  # How many operations its session had recorded before.
        self.began = time.perf_counter()
        self.size = 0
        self.code: list[Any] = []
        self.trail: list[Any] = []  # For each instruction its site, and then its detail.
        self.handles: list[weakref.ref[Any]] = []  # By slot.
        self.scalars: list[Any] = []
        self.inputs: list[Any] = []  # Arrays while it is pending, and then history's boxes.
        self.links: list[tuple[Segment, int] | None] = []  # What made each input.
        self.holders: list[Holder | None] = []  # The variable that held each input.
        self.carried: dict[int, Holder] = {}  # That of a result, when a later step in it began.
        self.carriers: list[Holder] = []  # What held an input, and may be the state of a loop.
        self.reads: dict[_sites.CallSite, int] = {}
        self.operands: dict[
            Any, int
        ] = {}  # Of the inputs: arrays by `id`, NumPy data by its start.
        self.places: dict[int, Any] = {}  # Of the committed operands.
        self.shardings: list[tuple[int, Any]] = []
        self.notes: list[Any] = []  # From the tape.
        self.waiting: list[tuple[Any, Callable[[Any], None]]] = []
        self.steps: list[Step] = []
        self.counts: dict[_sites.CallSite, int] = {}

    @property
    def instructions(self) -> Sequence[Instruction]:
        return self.pattern.instructions if self.pattern else decode(self.code)

    def note_bytes(self, nbytes: int) -> None:
        """Count a new input. Past the limit, the next operation asks whether to cut."""
        self.unchecked_bytes += nbytes
        if self.unchecked_bytes > MOST_ORPHANED_BYTES:
            self.room = 0

    def holds_too_much(self) -> bool:
        """Whether it keeps alive too much that eager JAX would have freed, such as old batches."""
        if self.unchecked_bytes > MOST_ORPHANED_BYTES:
            counts = list(map(sys.getrefcount, [object(), *self.inputs]))
            orphans = (x for x, count in zip(self.inputs, counts[1:]) if count <= counts[0] + 1)
            self.unchecked_bytes = sum(x.size * x.dtype.itemsize for x in orphans)
        return self.unchecked_bytes > MOST_ORPHANED_BYTES

    def note_carried(self) -> None:
        """A step begins. See which variables that held an input now hold a result."""
        holders, self.carriers, variables = self.carriers, [], Seen()
        for holder in holders:
            if type(x := holder.value(variables)) is LazyArray and x._segment is self:
                self.carried.setdefault(x._slot, holder)
                self.carriers.append(holder)

    def demand(self, slot: int) -> None:
        """Make sure that a result has been launched."""
        with LOCK:
            if self.pattern is None:
                self.session.read()
        self.raise_failure(slot)

    def raise_failure(self, slot: int) -> None:
        if slot in self.errors:
            message, cause = self.errors[slot]
            raise ExecutionError(message) from cause

    def launch_overdue(self) -> None:
        if tracing.is_distributed():  # Each process has its own clock, but all must cut alike.
            return
        with LOCK:
            if self.pattern is None and not self.session.differentiating:
                self.session.cut("a logged value had waited too long")

    def when_launched(self, x: Any, callback: Callable[[Any], None]) -> None:
        with LOCK:
            if x._real is not None:
                callback(x._real)
            elif self.pattern is None:
                self.waiting.append((x, callback))

    def take_waiting(self) -> list[tuple[Any, Callable[[Any], None]]]:
        waiting, self.waiting = self.waiting, []
        return waiting

    def run_now(self, op: _ops.Op, args: Sequence[Any], code: Sequence[Any], results: Any) -> None:
        """Run an operation as it is recorded, through its own program."""
        previous, executable = _state.trace, None if self.places else op.programs.get(())
        values, at = [], 2
        _set_trace(_EAGER)
        try:
            for x in args:
                if (operand := code[at]) >= 0:
                    values.append(x._real)
                elif type(x) is float and x and executable:  # The two zeros are equal.
                    values.append(executable.number.get(x, x))
                else:
                    values.append((self.scalars if operand & 1 else self.inputs)[~operand >> 1])
                at += 1
            if executable:  # Reading a clock would take a tenth of the time.
                values = executable.jitted(*values)
                TOTALS.executions += 1
            else:
                values = run_alone(op, values, bool(self.places))
        finally:
            _set_trace(previous)
        for x in results:
            x._real = values[x._slot - code[1]]

    def launch(self, site: _sites.CallSite) -> tuple[list[Any], str | None]:
        """Run the instructions. Returns the results that are held, and any notice for the user.

        Nothing changes until they are on their way, so after an interrupt it is still pending.
        """
        TOTALS.recording_seconds += time.perf_counter() - self.began
        pattern = PATTERNS.find(self.code, tuple(self.shardings))
        if self.direct:
            pattern.runs += 1
            _policy.note_direct_run(pattern, self.trail[:1])
            held = _policy.held(self.handles)
            self.pattern, self.room, self.code, self.handles = pattern, 0, [], []
            return held, None
        held = [x for x in _policy.held(self.handles) if x._slot in pattern.producers]
        slots = [x._slot for x in held]
        if self.shardings or self.places:
            slots = _policy.shared_outputs(pattern, self.places, jax.process_index()) or slots
        values: dict[int, Any] = {}
        notice = None
        if slots:
            now = _ops.context()
            unchanged = now is not None and now.settings is self.settings
            with tracing.using_trace(_EAGER) if unchanged else tracing.configured(self.settings):
                values = self._run(pattern, slots, site)
            if site.misses:
                notice = _explain.notice(self, pattern, site)
        for x in held:
            value = values[x._slot]
            if type(value) is Failure:
                self._spoil(x._slot, value, pattern)
            else:
                x._real = value
        self.pattern, self.room, self.code, self.handles = pattern, 0, [], []
        return held, notice

    def _run(self, pattern: Pattern, slots: list[int], site: _sites.CallSite) -> dict[int, Any]:
        session, program = self.session, pattern.program
        follows_itself, session.latest = session.latest is pattern, pattern
        pattern.runs += 1
        try:
            if program is not None and program.outputs.issuperset(slots):
                if site.misses <= _policy.MAX_SPECULATIVE_COMPILES or follows_itself:
                    site.misses = 0
                with _UNLESS_A_GUESS_WAS_WRONG:
                    return program(self.inputs, self.scalars)
            lockstep = bool(self.places) and tracing.is_distributed()
            if (
                program
                or lockstep
                or _policy.should_fuse(pattern, site, session.token, follows_itself)
            ):
                return self._compile(pattern, {*slots, *(program.outputs if program else ())}, site)
        except Exception:  # One at a time, only what depends on the fault is lost.
            pattern.failures += 1
        finally:
            if pattern.runs == 1:
                for instruction in pattern.instructions:
                    instruction.op.seen = True
        if (
            len(pattern.instructions) > 1
            and pattern.runs == 1
            and site.misses > _policy.MAX_SPECULATIVE_COMPILES
        ):
            _policy.note_restless(self.trail[0])
        return run_each(pattern.instructions, slots, self.inputs, self.scalars, bool(self.places))

    def _compile(self, pattern: Pattern, slots: set[int], site: _sites.CallSite) -> dict[int, Any]:
        start = time.perf_counter()
        home, guess = tracing.default_device(self.settings), pattern.program is None
        hasty = self.session.private and pattern.runs == 1 and _policy.is_quick_to_run(pattern)
        program = program_for(
            pattern.instructions, slots, self.places, home, self.scalars, guess, hasty
        )
        values = program(self.inputs, self.scalars)
        if not hasty:  # What the debugger records seldom runs again.
            PATTERNS.compiled(pattern, program)
        _explain.note_compile(self, pattern, site, time.perf_counter() - start)
        return values

    def _spoil(self, slot: int, failure: Failure, pattern: Pattern) -> None:
        at = pattern.producers[failure.slot]
        label, where = pattern.instructions[at].op.label, _sites.describe(self.trail[2 * at].line)
        message = (
            f"This array depends on `{label}`, which failed when it ran. It was recorded at "
            f"{where}. {type(failure.error).__name__}: {failure.error}"
        )
        self.errors = {**(self.errors or {}), slot: (message, failure.error)}

    def release(self) -> None:
        """Let go of everything. A pattern too can hold arrays, which a jitted function captured."""
        self.pattern = getattr(self.pattern, "token", self.pattern)
        self.kept, self.stored, self.health = False, None, None
        self.inputs = self.links = self.holders = self.trail = self.scalars = self.notes = []
        self.steps = []
