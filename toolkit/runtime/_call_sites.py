"""Call stacks, interned, and the Python loops that they run in."""

from __future__ import annotations

import dis
import functools
import linecache
import os
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from .._cache import Cache
from .._compat import jaxprs, tracing
from .._compat.jaxprs import RawFrame
from .._source import Holder, cell_label, is_user_file

MOST_SITES = 50_000
_COLLECTS = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
_ITERATES = {"FOR_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"}
_BUILT_IN_LOOPS = {"sum", "max", "min", "sorted", "map", "list", "tuple", "dict", "any", "all"}
_LOOPS_IN_C = {"reduce", "safe_map", "foreach", "unflatten"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}


class Span(NamedTuple):
    """The instructions of one loop."""

    first: int
    last: int
    statement: bool  # A `for` or `while`, and not a comprehension.


class PythonLoop:
    """A loop of the user's, as reached by one chain of calls."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


class CallSite:
    """One call stack from which JAX operations are recorded."""

    def __init__(self, traceback: Any) -> None:
        self.traceback = traceback
        self.moves: dict[
            CallSite | None, Any
        ] = {}  # By the site that came before: see `move_from`.
        self.followers: dict[Any, CallSite] = {}  # By traceback: those reached with no loop moving.
        self.holders: dict[int, Sequence[Holder]] = {}  # That each of its inputs was found in.
        self.searches: list[Sequence[Holder]] = []  # What each search of the variables found.
        self.statics: dict[int, Hashable] | None = {}  # None once they are known to change.
        self.misses = 0  # New traces in a row that were cut here.
        self.block: Any = None  # In which those were counted.
        self.read_at_once: Any = None
        self.keeps_changing: Any = None

    @functools.cached_property
    def frames(self) -> tuple[RawFrame, ...]:
        return tuple(zip(*self.traceback.raw_frames()))[::-1]

    @functools.cached_property
    def loops(self) -> tuple[PythonLoop, ...]:
        """The user's loops around this site, outermost first."""
        found = []
        for depth, (code, offset) in enumerate(self.frames):
            for span in _spans(code) if is_user_file(code.co_filename) else ():
                if span.statement and span.first <= offset <= span.last:
                    found.append(_loop(self.frames[:depth], code, span))
        return tuple(found)

    @functools.cached_property
    def line(self) -> tuple[str, int]:
        """The user's innermost file and line."""
        users = (frame for frame in self.frames[::-1] if is_user_file(frame[0].co_filename))
        frame = next(users, None)
        return (frame[0].co_filename, jaxprs.line_of(frame)) if frame else ("", 0)

    def forget_neighbours(self) -> None:
        """Or else the sites that are kept would keep all earlier ones alive."""
        self.moves.clear()
        self.followers.clear()

    def move_from(self, before: CallSite | None) -> PythonLoop | tuple[PythonLoop | None] | None:
        """What coming from `before` did to the loops: nothing, one turn of the innermost (that
        loop), or something more (a tuple of the loop that turned, if any)."""
        turned = _turned(before, self) if before and self.loops else None
        same = before is not None and before.loops == self.loops
        simple = same and (turned is None or turned is self.loops[-1])
        move = self.moves[before] = turned if simple else (turned,)
        if before is not None and move is None:
            before.followers[self.traceback] = self
        return move


class CallSites(Cache[object, CallSite]):
    """The sites by their tracebacks."""

    def __init__(self) -> None:
        super().__init__(MOST_SITES, CallSite.forget_neighbours)

    def of(self, traceback: object) -> CallSite:
        return self.get(traceback) or self.put(traceback, CallSite(traceback))

    def here(self) -> CallSite:
        return self.of(tracing.traceback_here())


def shared_depth(a: CallSite, b: CallSite) -> int:
    """How many frames, from the outermost, two sites have in common."""
    pairs = enumerate(zip(a.frames, b.frames))
    return next((i for i, (x, y) in pairs if x != y), min(len(a.frames), len(b.frames)))


def describe(line: tuple[str, int]) -> str:
    """Such as "`print(loss)` in cell 4, line 7"."""
    file, number = line
    text = linecache.getline(file, number).strip()
    where = (
        f"{cell_label(file) or os.path.basename(file)}, line {number}"
        if file
        else "outside your code"
    )
    return f"`{text:.70}` in {where}" if text else where


@functools.lru_cache(maxsize=4096)
def _loop(callers: tuple[RawFrame, ...], code: CodeType, span: Span) -> PythonLoop:
    return PythonLoop(len(callers))


def _turned(before: CallSite, site: CallSite) -> PythonLoop | None:
    """The user's loop that must have gone round between two operations, if any."""
    split = shared_depth(before, site)
    if before is not site:
        if split == min(len(before.frames), len(site.frames)):
            return None
        (was_in, was_at), (code, offset) = before.frames[split], site.frames[split]
        if code is not was_in or offset > was_at:
            return None
    for depth in range(min(split, len(site.frames) - 1), -1, -1):
        code, offset = site.frames[depth]
        if depth < split and _hides_a_loop(code, offset):
            return None
        last = before.frames[depth][1]
        if around := [span for span in _spans(code) if span.first <= offset and last <= span.last]:
            users = around[-1].statement and is_user_file(code.co_filename)
            return _loop(site.frames[:depth], code, around[-1]) if users else None
    return None


@functools.lru_cache(maxsize=4096)
def _hides_a_loop(code: CodeType, offset: int) -> bool:
    """Whether one instruction can call Python many times, as a call of `sum` or `map` does."""
    *earlier, now = (i for i in dis.get_instructions(code) if i.offset <= offset)
    if "CALL" not in now.opname:
        return now.opname in _ITERATES

    def start(instruction: dis.Instruction) -> Any:
        return instruction.positions and instruction.positions[::2]

    loads = (i for i in earlier[::-1] if i.opname.startswith("LOAD") and start(i) == start(now))
    if (callee := next(loads, None)) is None:
        return False
    plain = callee.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    return callee.argval in _LOOPS_IN_C or (plain and callee.argval in _BUILT_IN_LOOPS)


@functools.lru_cache(maxsize=4096)
def _spans(code: CodeType) -> list[Span]:
    """The loops of a function, outermost first, read from its bytecode."""
    instructions = list(dis.get_instructions(code))
    spans: dict[int, Span] = {}
    reached, falls_through = {0}, False
    for index, now in enumerate(instructions):
        if not (falls_through or now.offset in reached):  # Exception handlers also jump back.
            continue
        always = now.opname in ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
        falls_through = not always and now.opname not in _ENDS
        if now.opcode in dis.hasjrel:
            reached.add(now.argval)
            if now.argval <= now.offset:
                collects = any(i.opname in _COLLECTS for i in instructions[index - 2 : index])
                statement = not collects and code.co_name != "<genexpr>"
                spans[now.argval] = Span(now.argval, now.offset, statement)
    return sorted(spans.values(), key=lambda span: (span.first, -span.last))
