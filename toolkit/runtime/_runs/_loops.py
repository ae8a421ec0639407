"""The Python loops around a call site, whoever owns them, and when one of them turns."""

from __future__ import annotations

from typing import NamedTuple

from ..._source import CallStack, LoopSpan
from .._call_sites import CallSite, block_depth, turned


class CodeLoop(NamedTuple):
    """A loop as one chain of calls reached it. A cell that is run again has new loops."""

    depth: int  # Of its frame.
    nesting: int  # Among that frame's loops.
    callers: CallStack
    code: int  # The `id` of its frame's code.
    span: LoopSpan | None  # None for one that a call hides, as that of `functools.reduce` does.
    is_shown: bool  # It is neither JAX's nor ours.
    is_users: bool  # It is a `for` or a `while` in the user's code.


def _loop(stack: CallStack, depth: int, span: LoopSpan | None) -> CodeLoop:
    frame = stack.frames[depth]
    nesting = frame.loops.index(span) if span else len(frame.loops)
    is_users = frame.is_users and span is not None and span.is_statement
    callers = CallStack.of(stack.frames[:depth])
    return CodeLoop(depth, nesting, callers, id(frame.code), span, frame.is_shown, is_users)


def around(site: CallSite) -> tuple[CodeLoop, ...]:
    """The loops around a site, outermost first.

    Outside the block only the user's own count, and not those of a shell or a test runner.
    """
    if (found := site.derived.get(CodeLoop)) is None:
        stack, first = site.stack, block_depth(site.entry, site)
        loops = (
            _loop(stack, depth, span)
            for depth, frame in enumerate(stack.frames)
            if depth >= first or frame.is_users
            for span in (*frame.loops, *[None] * frame.hides_loop)
        )
        found = site.derived[CodeLoop] = tuple(x for x in loops if x.depth >= first or x.is_users)
    return found


def turn(before: CallSite, after: CallSite) -> CodeLoop | None:
    """The loop that began another iteration between operations at two sites, if any did."""
    if before not in after.derived:
        place = turned(before.stack, after.stack)
        loop = place and _loop(after.stack, *place)
        after.derived[before] = loop if loop in around(after) else None
    return after.derived[before]


def outermost(loops: tuple[CodeLoop, ...]) -> CodeLoop | None:
    return next((loop for loop in loops if loop.is_shown), None)
