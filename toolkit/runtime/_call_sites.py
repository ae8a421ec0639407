"""What lazy mode remembers about each place that records operations, and the loops around it.

Recording an operation looks up its traceback, and finds a `CallSite`. The first time that one site
follows another, their stacks show whether a Python loop has begun another iteration in between.
"""

from __future__ import annotations

import functools
import linecache
import os
from collections.abc import Hashable, Sequence
from typing import Any

from .._cache import Cache
from .._compat import jaxprs, tracing
from .._source import CallStack, CodeFrame, Holder, LoopSpan, Readers, cell_label

MOST_SITES = 50_000


class PythonLoop:
    """A loop of the user's, as reached by one chain of calls."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


# What happens to the loops between two operations. None means nothing, and a loop means only that
# it, the innermost, began another iteration. A tuple means that loops were also entered or left,
# and holds the one that began another iteration, if any. Recording tests the first two with `is`.
LoopChange = PythonLoop | tuple[PythonLoop | None] | None


class Backoff:
    """How many more times to skip laziness at a site. It grows each time that laziness fails."""

    def __init__(self, most: int) -> None:
        self.left, self._next, self._most = 0, 0, most

    def extend(self) -> None:
        self.left, self._next = self._next, min(4 * self._next or 1, self._most)

    def spend(self) -> bool:
        self.left -= 1
        return self.left >= 0


class CallSite:
    """Lazy mode's notes on one call stack from which operations are recorded."""

    def __init__(self, traceback: jaxprs.Traceback) -> None:
        self.traceback = traceback
        self.moves: dict[CallSite | None, LoopChange] = {}  # By the site that came before.
        # By traceback, the sites that have come next with no change to the loops.
        self.followers: dict[jaxprs.Traceback, CallSite] = {}
        self.holders: dict[int, Sequence[Holder]] = {}  # Where each of its inputs was found.
        self.searches: list[Sequence[Holder]] = []  # What each search of the variables found.
        self.readers: Readers = {}  # Of the variables that were looked at from here.
        self.statics: dict[int, Hashable] | None = {}  # None once they are known to change.
        self.misses = 0  # How many segments in a row that were cut here were new.
        self.block: object = None  # The `lazy()` block in which those were counted.
        self.advanced = 0.0  # The milliseconds of compiles that those had yet to earn.
        self.read_at_once: Backoff | None = None
        self.keeps_changing: Backoff | None = None
        self.entry = self  # Where lazy mode was entered, once the step log has seen this site.
        self.derived: dict[Hashable, Any] = {}  # What the search for steps has worked out.

    @functools.cached_property
    def stack(self) -> CallStack:
        return CallStack.from_raw(jaxprs.raw_frames(self.traceback))

    @functools.cached_property
    def loops(self) -> tuple[PythonLoop, ...]:
        """The user's loops around this site, outermost first."""
        stack = self.stack
        return tuple(
            _python_loop(stack, depth, span)
            for depth in stack.user_depths
            for span in stack.frames[depth].loops
            if span.is_statement
        )

    @functools.cached_property
    def line(self) -> tuple[str, int]:
        """The user's innermost file and line."""
        users = self.stack.user_depths
        return self.stack.frames[users[-1]].location[:2] if users else ("", 0)

    @functools.cached_property
    def caller(self) -> CallStack:
        """The frames that the user sees, which are the same whichever way JAX took the call."""
        return CallStack.of(tuple(frame for frame in self.stack.frames if frame.is_shown))

    def forget_neighbours(self) -> None:
        """Or else the sites that are kept would keep all earlier ones alive."""
        self.moves.clear()
        self.followers.clear()
        self.derived.clear()

    def move_from(self, before: CallSite | None) -> LoopChange:
        """What coming from `before` does to the loops. It is worked out once."""
        if before in self.moves:
            return self.moves[before]
        iterated = _iterated(before.stack, self.stack) if before and self.loops else None
        same = before is not None and before.loops == self.loops
        simple = same and (iterated is None or iterated is self.loops[-1])
        move = self.moves[before] = iterated if simple else (iterated,)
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


def _python_loop(stack: CallStack, depth: int, span: LoopSpan) -> PythonLoop:
    """Code is compared by value here, so a cell that is run again has the same loops."""
    callers = tuple((frame.code, frame.offset) for frame in stack.frames[:depth])
    return _interned_loop(callers, stack.frames[depth].code, span)


@functools.lru_cache(maxsize=4096)
def _interned_loop(callers: Sequence[Hashable], code: Hashable, span: LoopSpan) -> PythonLoop:
    return PythonLoop(len(callers))


def _iterated(before: CallStack, after: CallStack) -> PythonLoop | None:
    """The user's loop that must have begun another iteration between two operations, if any."""
    depth, span = turned(before, after) or (0, None)
    is_users = span and span.is_statement and after.frames[depth].is_users
    return _python_loop(after, depth, span) if span and is_users else None


def turned(before: CallStack, after: CallStack) -> tuple[int, LoopSpan | None] | None:
    """The depth and the span of the loop that must have turned between two operations, if any.

    That takes a function which has not just moved forward. The loop is the nearest one around it.
    It has no span if a call hides it, as that of `sum` or `functools.reduce` does.
    """
    split = before.shared_depth(after)
    if before is not after:
        if split == min(len(before.frames), len(after.frames)):
            return None
        old, new = before.frames[split], after.frames[split]
        if new.code is old.code:
            if _leads_forward(old, new):
                return None
        elif old.is_shown or new.is_shown or not after.frames[split - 1].is_shown:
            return None
        else:  # One instruction has called again, as `x + 1` does for a real and then a lazy `x`.
            split -= not after.frames[split - 1].hides_loop
    for depth in range(min(split, len(after.frames) - 1), -1, -1):
        frame = after.frames[depth]
        if depth < split and frame.hides_loop:
            return depth, None
        if around := [span for span in frame.loops if span in before.frames[depth].loops]:
            return depth, around[-1]
    return None


@functools.lru_cache(maxsize=4096)
def _leads_forward(old: CodeFrame, new: CodeFrame) -> bool:
    return new.listing.leads_forward(old.offset, new.offset)


def block_depth(entry: CallSite, site: CallSite) -> int:
    """The depth of the block's own frame. A cell's lies below the shell that began the block."""
    shared = entry.stack.shared_depth(site.stack)
    names = "<module>", "<cell line"  # IPython 7 uses the second.
    cells = (i for i, f in enumerate(site.stack.frames) if f.code.co_name.startswith(names))
    return max(shared, max(cells, default=0))
