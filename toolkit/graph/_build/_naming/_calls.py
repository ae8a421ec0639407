"""Rebuilding the calls that made a body, from the stacks of its consecutive operations.

A `FunctionRun` is one run of a Python function, and holds a `CallRecord` for each instruction that
made operations. A call holds the runs beneath it. JAX's own frames have neither.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...._source import CallStack, CodeFrame, Expression, Literal, Lookup, Name, Result
from ..._ir import Node, Tensor
from ..._lookup import Leaves
from .._origins import NameScope, Origin

_MAKES_FUNCTION = {"MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"}


class Event(NamedTuple):
    """An operation, or a call of `name`."""

    origin: Origin
    node: Node
    outputs: Sequence[Tensor]
    backward: bool = False


class Returned(NamedTuple):
    """The results of a jitted function, which JAX records. `depth` is that of its first frame."""

    depth: int
    leaves: Leaves


@dataclasses.dataclass(eq=False, slots=True)
class CallRecord:
    """One run of an instruction, which made the events from `start` up to `end`."""

    frame: CodeFrame | None  # Only the call that holds a whole body has none.
    depth: int
    run: FunctionRun | None
    scope: ScopeRun | None  # Of its function.
    start: int
    first_live: int
    end: int = 0
    results: Sequence[Tensor] = ()  # What it made that later code reads.
    runs: list[FunctionRun] = dataclasses.field(default_factory=list)
    returned: Leaves | None = None  # What it returned, if JAX recorded that.

    def walk(self) -> Iterator[CallRecord]:
        """This call and all beneath it, each before those in it."""
        pending = [self]
        while pending:
            yield (call := pending.pop())
            for run in reversed(call.runs):
                pending += reversed(run.calls)


@dataclasses.dataclass(eq=False, slots=True)
class FunctionRun:
    frame: CodeFrame  # Its first.
    depth: int
    caller: CallRecord
    first_live: int
    results: Sequence[Tensor] = ()
    calls: list[CallRecord] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class ScopeRun:
    """One run of a module, of a jitted function or of a `with jax.named_scope(...)`."""

    entry: NameScope
    parent: ScopeRun | None
    start: int
    end: int = 0
    run: FunctionRun | None = None  # The first at or beneath its depth.
    call: CallRecord | None = None  # One that is all in it, such as `jax.vmap(self.linear)(x)`.
    label: str = ""
    other_labels: tuple[str, ...] = ()
    path: str = ""  # Within its body, with a slash at the end.


class Transition(NamedTuple):
    """What goes on running from the stack of one operation to that of the next."""

    calls: int  # How many of the outer frames are still in the same call.
    functions: int  # How many are still in the same run of their function.
    doubtful: bool
    shared: int  # How many frames the stacks have in common.


Transitions = dict[tuple[CallStack, CallStack], Transition]


@dataclasses.dataclass(eq=False)
class Events:
    """What one body did, in order."""

    items: list[Event] = dataclasses.field(default_factory=list)
    last_read: dict[Tensor, int] = dataclasses.field(default_factory=dict)  # By which event.
    saved: set[Tensor] = dataclasses.field(default_factory=set)  # For the backward pass.
    returns: dict[int, list[Returned]] = dataclasses.field(default_factory=dict)  # After which.
    # Events at which the call at some depth begins again, though the stacks do not show it.
    restarts: dict[int, int] = dataclasses.field(default_factory=dict)


class CallTree:
    """The calls and the scopes of one body."""

    def __init__(self, events: Events, transitions: Transitions) -> None:
        self.events, self._transitions = events.items, transitions
        self.last_read, self._saved = events.last_read, events.saved
        self.root = CallRecord(None, -1, None, None, 0, 0)
        self.scopes: list[ScopeRun] = []
        self.scope_of: list[ScopeRun | None] = []  # For each event.
        self._calls, self._run = [self.root], self.root.run  # `_run` is between two calls.
        self._scopes: list[ScopeRun] = []
        self._live: list[Tensor] = []
        previous = None
        for index, (origin, _, outputs, backward) in enumerate(self.events):
            if backward:  # It has the stack of its forward operation, but ran where `grad` did.
                outer = origin.transforms[: (*origin.transforms, "transpose").index("transpose")]
                entries = origin.stack.differentiations[outer.count("jvp") :]
                depth = entries[0] if entries else origin.base
                self._close(depth, depth, index)
            elif origin is not previous:
                self._move(previous, origin, index, events.restarts.get(index))
                previous = origin
            self._live += outputs
            self.scope_of.append(self._scopes[-1] if self._scopes else None)
            for depth, leaves in events.returns.get(index, ()):
                next(c for c in reversed(self._calls) if c.depth < depth).returned = leaves
        end = self.root.end = len(self.events)
        self._close(0, 0, end)
        self.root.results = self._outliving(0, end)
        for scope in self._scopes:
            scope.end = end

    def unread(self, start: int, end: int) -> Sequence[Tensor]:
        """What some events made that nothing reads: dead code, or an unused part of a result."""
        indices, tensors = self._unread
        return tensors[bisect.bisect_left(indices, start) : bisect.bisect_left(indices, end)]

    @functools.cached_property
    def _unread(self) -> tuple[list[int], list[Tensor]]:
        read, saved = self.last_read, self._saved
        found = {
            tensor: index
            for index, event in enumerate(self.events)
            for tensor in event.outputs
            if tensor not in read and tensor not in saved
        }
        ordered = sorted(found, key=found.__getitem__)
        return [found[tensor] for tensor in ordered], ordered

    def _move(self, before: Origin | None, after: Origin, index: int, restart: int | None) -> None:
        calls, functions = self._kept(before, after) if before else (0, 0)
        if restart is not None and restart < calls:
            calls, functions = restart, restart + 1
        scopes, kept = self._scopes, 0
        for old, new in zip(scopes, after.scopes):
            entry = old.entry
            if entry.name != new.name or entry.depth != new.depth:
                if entry.is_module and entry.depth < functions:  # Its library says it is another.
                    calls, functions = _next_iteration(after.stack.frames, entry.depth)
                break
            if new.depth >= functions if new.is_module else new.call is not entry.call:
                break
            kept += 1
        self._close(calls, functions, index)
        for scope in scopes[kept:]:
            scope.end = index
        del scopes[kept:]
        for entry in after.scopes[kept:]:
            scopes.append(ScopeRun(entry, scopes[-1] if scopes else None, index))
        self.scopes += scopes[kept:]
        self._open(after, index)

    def _kept(self, before: Origin, after: Origin) -> tuple[int, int]:
        """How many of the outer calls, and of the outer functions, are still the same ones."""
        pair = before.stack, after.stack
        if (transition := self._transitions.get(pair)) is None:
            transition = self._transitions[pair] = _transition(*pair)
        calls, functions, doubtful, shared = transition
        if calls < shared and calls < _traced_depth(before, after):
            return shared, shared  # A loop outside a traced function cannot turn while that runs.
        if doubtful and len(self._calls) > 1:
            first = self.events[self._calls[-1].start].origin
            if first.stack is not after.stack:
                return after.stack.tail, after.stack.tail
        return calls, functions

    def _open(self, origin: Origin, index: int) -> None:
        stack, call, live = origin.stack, self._calls[-1], len(self._live)
        start, run, self._run = max(call.depth + 1, origin.base), self._run, None
        scopes, entered = self._scopes, 0
        for depth in stack.shown_depths:
            if depth < start:
                continue
            frame = stack.frames[depth]
            if run is None or run.depth != depth:
                call.runs.append(run := FunctionRun(frame, depth, call, live))
            while entered < len(scopes) and scopes[entered].entry.depth <= depth:
                scopes[entered].run = scopes[entered].run or run
                entered += 1
            call = CallRecord(
                frame, depth, run, scopes[entered - 1] if entered else None, index, live
            )
            run.calls.append(call)
            self._calls.append(call)

    def _close(self, calls: int, functions: int, end: int) -> None:
        run = self._run
        while self._calls[-1].depth >= calls:
            call = self._calls.pop()
            call.end, call.results = end, self._outliving(call.first_live, end)
            if run := call.run:
                run.results = call.results if len(run.calls) == 1 else ()
                if run.depth >= functions:
                    run.results = run.results or self._outliving(run.first_live, end)
        self._run = run if run and run.depth < functions else None

    def _outliving(self, first: int, end: int) -> list[Tensor]:
        """Those of the tensors from `first` on that are read at `end` or later."""
        last_read = self.last_read.get
        found = self._live[first:] = [t for t in self._live[first:] if last_read(t, -1) >= end]
        return found


def _traced_depth(before: Origin, after: Origin) -> int:
    """Where the innermost body, or call of a jitted function, that holds two operations begins."""
    pairs = zip(before.scopes, after.scopes)
    jitted = (a.depth for a, b in pairs if a.call and a.call is b.call and not a.is_module)
    return max([after.base, *jitted])


def _next_iteration(frames: Sequence[CodeFrame], depth: int) -> tuple[int, int]:
    """What goes on running when the function at `depth` is called again."""
    for at in reversed(range(depth)):
        if _loops_within_call(frames[at], frames[at + 1 : at + 2]):
            return at + 1, at + 1
        if frames[at].loops:
            return at, at + 1
    return depth, depth


def _loops_within_call(frame: CodeFrame, beneath: Sequence[CodeFrame]) -> bool:
    """Whether one run of an instruction, such as a call of `sum`, calls Python again and again."""
    match call := frame.expressions.calls.get(frame.offset) if frame.is_users else None:
        case Result(callee=Lookup(of=Name("math"), key=Literal("prod"))):
            return True
        case Result() if any(inner.code.co_name == call.function for inner in beneath):
            return False  # It is written in Python, so any loop of its own has a frame.
        case Result() if any(_is_called_back(x, frame, beneath) for x in call.arguments.values()):
            return True
    return frame.hides_loop and frame.listing.at(frame.offset).op != "FOR_ITER"


def _is_called_back(argument: Expression, frame: CodeFrame, beneath: Sequence[CodeFrame]) -> bool:
    """Whether it is a `map`, or a lambda that runs with no frame between it and the call."""
    match argument:
        case Result(callee=Name("map")):
            return True
        case Result(offset, None) if frame.listing.at(offset).op in _MAKES_FUNCTION:
            lambdas = (inner.code for inner in beneath if inner.code.co_name == "<lambda>")
            return any(code in frame.code.co_consts for code in lambdas)
    return False


def _transition(before: CallStack, after: CallStack) -> Transition:
    """A function that seems to run backwards has been called again, by the nearest loop around it.

    JAX repeats itself for reasons of its own, so a repeat that only its frames show is in doubt.
    """
    old, new = before.before_bind, after.before_bind
    depth = next((i for i, pair in enumerate(zip(old, new)) if pair[0] is not pair[1]), None)
    if depth is None:
        depth, doubtful = min(len(old), len(new)), True
    else:
        a, b = old[depth], new[depth]
        if a.code is b.code and (b.offset > a.offset or any(loop in a.loops for loop in b.loops)):
            return Transition(depth, depth + 1, False, depth)
        if a.code is not b.code and (a.code.co_flags | b.code.co_flags) & inspect.CO_GENERATOR:
            return Transition(depth, depth, False, depth)  # It takes turns with what consumes it.
        doubtful = depth > max(before.tail, after.tail)
    calls, functions = _next_iteration(new, depth)
    return Transition(calls, functions, doubtful and calls < depth, depth)
