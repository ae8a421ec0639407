"""When compiling a segment pays, and when recording does not.

There is one rule: a pattern runs unfused until that has cost what compiling it would. Running it
unfused costs the launches of its operations, and the compiles of those that have no program yet.
All costs are estimates in milliseconds, so a program compiles the same on every run and process.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._call_sites import Backoff, CallSite
from .._instructions import Pattern
from ._periods import cost_alone, cost_fused

_LAUNCH, _ELEMENT = 0.015, 1e-6  # What fusing saves for each operation, and each element it gives.
_ADVANCE = 50  # What one line may spend on compiles in the hope that its patterns repeat.
# Fusing only puts off an operation's own compile, so that counts for no more than twice its cost.
_PUT_OFF = 2


class Account:
    """What fusing one pattern would cost, and what not fusing it has."""

    def __init__(self, pattern: Pattern) -> None:
        ops = [op for op, _, _ in pattern.instructions]
        self.owed, self.unseen = cost_fused(ops), {op for op in ops if not op.programs}
        self.per_run = _LAUNCH * len(ops) + _ELEMENT * sum([op.elements for op in ops])


def should_fuse(pattern: Pattern, site: CallSite, is_partial: bool) -> bool:
    """Whether to compile a segment that has no program yet, which was cut at `site`.

    One that has only some turns of a loop spares no operation its own compile: the rest needs it.
    """
    if len(pattern.instructions) == 1 or pattern.failures > 1:
        return False
    account = pattern.account = pattern.account or Account(pattern)
    account.owed -= account.per_run
    unseen, account.unseen = () if is_partial else account.unseen, set()
    spared = {op: min(cost_alone(op), _PUT_OFF * cost_alone(op) - op.put_off) for op in unseen}
    total = sum(spared.values())
    if account.owed - total > (_ADVANCE - site.advanced) * (site.misses <= 2):
        return False
    site.advanced += max(account.owed - total, 0)
    for op, share in spared.items():
        op.put_off += share * min(max(account.owed, 0) / (total or 1), 1)
    pattern.account = None  # If its program is ever dropped, it must earn another.
    return True


def is_quick_to_run(pattern: Pattern) -> bool:
    """Whether a long segment runs once without XLA's tuning in less time than that tuning takes."""
    ops = [op for op, _, _ in pattern.instructions]
    if len(ops) < 256 or any(op.contents.control_flow for op in ops):
        return False
    return sum(op.elements for op in ops) < 100_000 * len(ops)


def note_read_at_once(site: CallSite) -> None:
    """The result of the operation at `site` was read before anything else was recorded."""
    site.read_at_once = site.read_at_once or Backoff(512)
    site.read_at_once.extend()


def is_read_at_once(site: CallSite) -> bool:
    return site.read_at_once is not None and site.read_at_once.spend()


def note_keeps_changing(site: CallSite) -> None:
    """The segment that began at `site` was yet another new one."""
    site.keeps_changing = site.keeps_changing or Backoff(256)
    site.keeps_changing.extend()


def keeps_changing(site: CallSite) -> bool:
    return site.keeps_changing is not None and site.keeps_changing.spend()


def note_direct_run(pattern: Pattern, first: Sequence[CallSite]) -> None:
    if pattern.runs > 1 and first:  # It repeats after all.
        first[0].keeps_changing = None


def shared_outputs(pattern: Pattern, places: dict[int, Any], process: int) -> list[int]:
    """Every result, if the segment spans processes: each of those frees arrays in its own time."""
    spans = {place for place in places.values() if isinstance(place, tuple)}
    shared = {place for place in spans if any(device.process_index != process for device in place)}
    return list(pattern.producers) if shared else []
