"""When compiling a segment pays, and when recording does not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._call_sites import Backoff, CallSite
from .._instructions import Pattern
from ._periods import is_costly_to_fuse

MAX_SPECULATIVE_COMPILES = 3  # After this many cache misses in a row at one line, run unfused.
RUNS_BEFORE_COMPILE = 8  # A segment from such a line is still compiled once it has run this often.
_OPS_PER_COMPILE = 8  # Compiling one operation alone takes about as long as fusing this many.


def should_fuse(pattern: Pattern, site: CallSite, block: Any, follows_itself: bool) -> bool:
    """Whether to compile a segment that has no program yet, which was cut at `site`."""
    if len(pattern.instructions) == 1 or pattern.failures > 1:
        return False
    if pattern.runs == 1 and is_costly_to_fuse([op for op, _, _ in pattern.instructions]):
        return False
    if site.block is not block and site.misses < MAX_SPECULATIVE_COMPILES:
        site.misses = 0
    site.block = block
    site.misses += 1
    if (
        site.misses <= MAX_SPECULATIVE_COMPILES
        or pattern.runs >= RUNS_BEFORE_COMPILE
        or (follows_itself and pattern.runs > 1)
    ):
        return True
    new = {op for op, _, _ in pattern.instructions if not op.seen}
    return (len(new) - 1) * _OPS_PER_COMPILE > len(pattern.instructions)


def is_quick_to_run(pattern: Pattern) -> bool:
    """Whether a long segment runs once without XLA's tuning in less time than that tuning takes."""
    ops = [op for op, _, _ in pattern.instructions]
    if len(ops) < 256 or any(op.contents.control_flow for op in ops):
        return False
    return sum(aval.size for op in ops for aval in op.outs) < 100_000 * len(ops)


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
