"""Where one step ends and the next begins, given the two updates of the state."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._source import CallStack
from .._call_sites import CallSite
from .._log import Code
from .._segment import SHIFT, SLOT
from ._events import positions_like
from ._flow import DataFlow
from ._loops import CodeLoop, around, outermost, turn

_FURTHEST = 100_000  # Instructions that are looked at to place one boundary.


class StepLink(NamedTuple):
    """What lies between an update and the next one that reads its result."""

    loop: CodeLoop | None  # The outermost that turned.
    start: int | None  # Of the next step. None if both updates are parts of one step.
    repeats: int = 0  # If not 0, it stands for so many more of the link before it.


def _turns_within(code: Code) -> tuple[list[int], list[CodeLoop]]:
    if (found := code.derived.get(CodeLoop)) is None:
        loops = list(map(turn, code.sites, code.sites[1:]))
        positions = [at + 1 for at, loop in enumerate(loops) if loop]
        found = code.derived[CodeLoop] = positions, [loop for loop in loops if loop]
    return found


def turns(flow: DataFlow, after: int, last: int) -> Iterator[tuple[int, CodeLoop]]:
    """Each loop that turned between two instructions, with the position of what came next."""
    site = flow.site(after)
    for base, code, span in flow.spans(after + 1, last + 1):
        if not span.start and (loop := turn(site, code.sites[0])):
            yield base, loop
        positions, loops = _turns_within(code)
        for i in range(*(bisect.bisect_left(positions, edge) for edge in (span.start, span.stop))):
            yield base + positions[i], loops[i]
        site = code.sites[-1]


def link(flow: DataFlow, a: int, b: int) -> StepLink:
    """Between the update at `a` and the later one at `b`."""
    if (b >> SHIFT) - (a >> SHIFT) > 1:
        return _link(flow, a, b)
    derived, base = flow.code(b).derived, b & ~SLOT
    if (known := derived.get(key := (StepLink, flow.code(a), a - base, b - base))) is None:
        loop, start, _ = _link(flow, a, b)
        known = derived[key] = loop, None if start is None else start - base
    return StepLink(known[0], None if known[1] is None else base + known[1])


def _link(flow: DataFlow, a: int, b: int) -> StepLink:
    before, after = flow.event(a), flow.event(b)
    best: tuple[int, CodeLoop] | None = None
    stop, shared = b, {*before.loops} & {*after.loops}
    for position, loop in turns(flow, a, b):
        if position > stop:
            break
        if loop in shared and (best is None or loop[:2] < best[1][:2]):
            if best is None:  # Later turns only separate micro-batches.
                stop = _next_like(flow, position, b)
            best = position, loop
    if best:
        return StepLink(best[1], best[0])
    if before.is_call and after.is_call and _under_one_gradient(flow, a, b):
        return StepLink(None, None)
    direct = turn(flow.site(a), flow.site(b))
    if before.rank and flow.site(a).caller is flow.site(b).caller and after.loops:
        direct = after.loops[-1]  # One of the two calls may have been fused, and one not.
    if direct and direct in after.loops:  # Or another thread's work came between.
        return StepLink(direct, b)
    in_one_turn = before.loops == after.loops and any(loop.is_shown for loop in after.loops)
    repeats = before.origin == after.origin and before.rank
    if in_one_turn and not (repeats and (not after.is_call or reads_result(flow, b, a))):
        return StepLink(None, None)
    return StepLink(None, _outermost_change(flow, a, b))


def _under_one_gradient(flow: DataFlow, a: int, b: int) -> bool:
    """Whether no instruction from one to the other, and so no update, lies outside a `grad`."""
    spans = flow.spans(a, b + 1)
    return all(code.sites[at].stack.differentiations for _, code, span in spans for at in span)


def _next_like(flow: DataFlow, start: int, b: int) -> int:
    like = flow.event(b)
    spans = flow.spans(start, b + 1)
    return next(
        base + at for base, code, span in spans for at in positions_like(code, like) if at in span
    )


def reads_result(flow: DataFlow, b: int, a: int) -> bool:
    """Whether one instruction takes a result of another as it is."""
    made = map(flow.entry(b).made_by, flow.instruction(b).operands)
    return any(at and at >> SHIFT == a >> SHIFT and flow.maker(at) == a for at in made)


def _outermost_change(flow: DataFlow, a: int, b: int) -> int:
    """With no loop to go by, the last place at which the call stack changed furthest out."""
    best, least, after, later = b, (1 << 30, True), flow.site(b), b
    for position, site in flow.backwards(b):
        if position < a or b - position >> SHIFT > _FURTHEST:
            break
        depth = site.stack.shared_depth(after.stack)
        old, new = (s.stack.frames[depth : depth + 1] for s in (site, after))
        if (change := (depth, not (old and new) or old[0].code is new[0].code)) < least:
            best, least = later, change
        after, later = site, position
    return best


def past_side_work(flow: DataFlow, start: int, anchor: int, usual: CallStack) -> int:
    """Where a step begins if its turn opens with work that the turn before did not open with.

    Validation at the top of an epoch reads the last step's result, and belongs to that step. What
    the update depends on, such as a shuffle, stays.
    """
    spans = list(flow.spans(start, (anchor | SLOT) + 1))
    sites = ((base + at, code.sites[at]) for base, code, span in spans for at in span)
    later = next((position for position, site in sites if site.caller is usual), anchor + 1)
    if later > anchor:
        return start
    for base, code, span in reversed(spans):
        entry = flow.entry(base)
        for at in reversed(span):
            if base + at >= later:
                made = map(entry.made_by, code.pattern.instructions[at].operands)
                recent = (x for x in made if x and x >> SHIFT >= start >> SHIFT)
                later = min([later, *(p for p in map(flow.maker, recent) if p >= start)])
    return later


def like_next_step(flow: DataFlow, anchor: int, floor: int, start: int, next_anchor: int) -> int:
    """Where the first step of a loop begins, whose first update is at `anchor`.

    Up to there, it does what the second step, at `start`, does before its own first update.
    """
    spans = flow.spans(start, _next_like(flow, start, next_anchor))
    sites = collections.Counter(code.sites[at].caller for _, code, span in spans for at in span)
    first, found, loops = flow.site(start).caller, anchor, flow.event(anchor).loops
    for position, site in flow.backwards(anchor):
        if not sites[first] or position <= floor or outermost(around(site)) != outermost(loops):
            break
        if sites[site.caller]:
            sites[site.caller] -= 1
            found = position
    return found


def after_barriers(flow: DataFlow, a: int, b: int, loop: CodeLoop) -> Sequence[int]:
    """The turns of `loop` between two updates that follow a barrier of its own."""
    entries: list[int] = []
    for site, numbers in flow.log.barriers.items():
        if is_barrier_of(site, loop):
            entries += numbers[
                bisect.bisect(numbers, a >> SHIFT) : bisect.bisect(numbers, b >> SHIFT)
            ]
    if len(entries) < 2:
        return ()
    starts = [position for position, turned in turns(flow, a, b) if turned == loop]
    following = (bisect.bisect_left(starts, number << SHIFT) for number in sorted(entries))
    return [starts[i] for i in dict.fromkeys(following) if i < len(starts)]


def is_barrier_of(site: CallSite, loop: CodeLoop) -> bool:
    return [other for other in around(site) if other.is_users][-1:] == [loop]
