"""Choosing the entries of the step log that a graph shows, and reading them back as segments."""

from __future__ import annotations

import types
from collections.abc import Iterator, Sequence
from typing import Any

from ...graph import Missing
from .._instructions import input_operand
from .._log import FED, LET_GO, UNNEEDED, Back, Entry, Input, Log
from .._runs import DataFlow, LoggedRun, Place, around, extent, outermost
from .._segment import SHIFT, Derivative, Links, Segment
from ._to_graph import Replayed, input_key

MOST_OPERATIONS = 200_000  # In one graph. What lies further back becomes an input.

Spans = dict[int, range]  # By the number of an entry, the part of its instructions.


def segments_of(log: Log, spans: Spans) -> Iterator[tuple[Segment, range]]:
    for number in sorted(spans):
        if (entry := log.entry(number)).fed is not None:
            yield _segment(log, entry), spans[number]


def _segment(log: Log, entry: Entry) -> Segment:
    """An entry as it was recorded, with a `Kept` or a `Replayed` for each input."""
    code, wiring, base, fed = entry.code, entry.wiring, entry.base, entry.fed or ()
    owner: Any = types.SimpleNamespace(entry=code.entry)
    segment = Segment(owner, code.settings, 0)
    segment.base, segment.pattern, segment.size = base, code.pattern, len(code.sites)
    segment.places, segment.carried, segment.is_pending = code.places, code.carried, code.is_pending
    segment.holders, segment.scalars = list(wiring.holders), list(fed[wiring.scalars])
    segment.held = code.held
    segment.links, segment.inputs = list(entry.links()), inputs_of(entry)
    segment.stored = list(map(log.store.value, fed[wiring.stored])) or None
    details = [Derivative(base - x.distance) if type(x) is Back else x for x in code.details]
    for at, shown in zip(code.shown, fed[wiring.shown]):
        details[at] = shown
    segment.trail = [item for pair in zip(code.sites, details) for item in pair]

    def address(end: object) -> object:
        if type(end) is Input:
            return input_key(segment, end.position)
        return base - end.distance if type(end) is Back else end

    segment.notes = [
        Links(address(loss), [(address(a), address(b)) for a, b in pairs])
        for loss, pairs in code.notes
    ]
    return segment


def inputs_of(entry: Entry) -> list[Replayed | Missing | object]:
    fed = entry.fed_inputs()
    return [
        Replayed(link) if link else fed.get(input_operand(i), LET_GO) if group == FED else UNNEEDED
        for i, (link, group) in enumerate(zip(entry.links(), entry.wiring.groups))
    ]


def behind(flow: DataFlow, roots: Sequence[int], floor: int, ceiling: int | None) -> Spans:
    """The entries between two positions that some results need, with their backward pass."""
    end, spans, size = ceiling or flow.log.end << SHIFT, Spans(), 0

    def add(number: int) -> bool:
        nonlocal size
        for _, _, span in flow.spans(max(number << SHIFT, floor), min(number + 1 << SHIFT, end)):
            spans[number], size = span, size + len(span)
        return number in spans and size <= MOST_OPERATIONS

    for number in flow.entries_behind(roots, floor):
        if flow.log.entry(number).fed is None or not add(number):
            break
    for number in sorted(spans):  # A cut may have come before the end of a gradient.
        while number + 1 not in spans and flow.log.has(number + 1 << SHIFT):
            last, first = flow.code(number << SHIFT).sites[-1], flow.site(number + 1 << SHIFT)
            if not (last.stack.differentiations and first.stack.differentiations):
                break
            if not add(number := number + 1):
                break
    return spans


def state_names(flow: DataFlow, run: LoggedRun, step: int) -> dict[int, str]:
    """The variables in which the loop hands a step's results to the next, by address."""
    if step + 1 == len(run):  # It has no next step, so they are where the one before left its own.
        before = state_names(flow, run, step - 1) if step > run.forgotten else {}
        moved = ((Place(flow, run, step - 1, at).address_in(step), x) for at, x in before.items())
        return {address: name for address, name in moved if address}
    first, (start, end), found = run.start(step), extent(flow, run, step + 1), dict[int, str]()
    if not flow.log.has(first) or not flow.log.has(start):
        return {}
    for base, code, _ in flow.spans(start, end):
        entry = flow.entry(base)
        within = ((base + slot, holder) for slot, holder in code.carried.items())
        for address, holder in (*zip(entry.links(), entry.wiring.holders), *within):
            if not (holder and address and flow.log.has(address)):
                continue
            if first <= flow.maker(address) < start:
                found.setdefault(address, holder.name)
    return found


def whole_step(flow: DataFlow, run: LoggedRun, step: int) -> Spans:
    """All that a step's loop did in it, validation and logging included."""
    home = outermost(flow.event(anchor := run.anchor(step)).loops)
    if len(run) == 1 and not run.loops and anchor >> SHIFT > run.start(step) >> SHIFT:
        return update(flow, run, step)  # With no loop, what came before may be unrelated.
    return {
        base >> SHIFT: span
        for base, code, span in flow.spans(*extent(flow, run, step))
        if base >> SHIFT == run.anchor(step) >> SHIFT
        or home is None
        or any(outermost(around(code.sites[at])) == home for at in (span[0], span[-1]))
    }


def update(flow: DataFlow, run: LoggedRun, step: int) -> Spans:
    """The part of a step that updates the state: what feeds its anchor, and what follows from it.

    Other loops, such as that of a validation, are left out, and so are other models.
    """
    anchor, (start, end) = run.anchor(step), extent(flow, run, step)
    loops = flow.event(anchor).loops
    inside = [loop for loop in loops if loop in run.loops][-1:]
    following = {anchor >> SHIFT}
    for base, code, span in flow.spans(anchor, end):
        site, op = code.sites[span[0]], code.pattern.instructions[span[0]].op
        others = (x for x in around(site) if x.is_shown and x not in loops)
        is_elsewhere = (op.users_jit and any(others)) or not set(inside).issubset(around(site))
        if not is_elsewhere and not following.isdisjoint(
            x >> SHIFT for x in flow.entry(base).sources
        ):
            following.add(base >> SHIFT)
    roots = [
        base + slot
        for number in following
        for base, code, span in flow.spans(
            max(start, number << SHIFT), min(end, number + 1 << SHIFT)
        )
        for made in code.pattern.instructions[span.start : span.stop]
        for slot in made.slots
    ]
    return behind(flow, roots, start, end)
