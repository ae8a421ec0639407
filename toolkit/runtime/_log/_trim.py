"""Keeping the step log within its budgets.

Data spills to disk first. Then checkpoints are thinned, which only makes replays longer. Then old
stretches are let go, apart from those in which something went wrong. Their scalars stay, and so
does the record of what ran, which steps are numbered by, until even those do not fit.
"""

from __future__ import annotations

import array
import bisect
import collections
import itertools
import math
import time
from collections.abc import Iterable

import numpy as np

from ..._compat import tracing
from ..._values import count_bad
from .._segment import SHIFT, SLOT
from ._log import Log
from ._store import Kept
from ._stretch import Stretch

SPILL_SHARE = 0.05  # Of the run's time.
_GRACE = 0.5  # Seconds of spilling that a short run is allowed as well.
_MOST_SPIKES, _MOST_BAD = 3, 2  # Stretches of each kind that outlast the others.
_SPIKE = 10  # A jump of this many times the usual change from one step to the next.


def trim(log: Log, nbytes: int) -> None:
    """Bring the log within its budgets, with room for `nbytes` more on the host or on disk."""
    store, budget = log.store, log.store.budgets.host
    log.waypoints.drop()
    if nbytes > budget + store.disk_budget:
        nbytes = 0  # They are lost anyway, so nothing should go for them.
    goal = budget - budget // 16
    while log.is_crowded and _let_go_of_one(log, False):
        pass
    while True:
        if (excess := log.nbytes - goal) > 0 and _may_spill(log):
            start = time.perf_counter()
            store.spill(excess)
            log.spill_seconds += time.perf_counter() - start
        room = budget - log.nbytes
        if log.nbytes <= goal and nbytes <= room + max(store.disk_room, 0):
            return
        if not (_thin(log) or _let_go_of_one(log, room < 0) or _forget_oldest(log, goal)):
            return


def _may_spill(log: Log) -> bool:
    elapsed = log.seconds + time.perf_counter() - log.open.began
    return log.spill_seconds < SPILL_SHARE * elapsed + _GRACE or tracing.is_distributed()


def _recomputable(before: Stretch, stretch: Stretch) -> dict[int, Kept]:
    """The part of a checkpoint that replaying the stretch before it gives."""
    return {at: kept for at, kept in stretch.checkpoint.items() if at >> SHIFT >= before.first}


def _thin(log: Log) -> bool:
    """Join the two shortest neighbours, if checkpoints take over a quarter of what is stored."""
    pairs = [
        (a, b, sum(kept.nbytes for kept in _recomputable(a, b).values() if kept.array is None))
        for a, b in itertools.pairwise(log.stretches[:-1])
        if a.fed is not None and b.fed is not None
    ]
    if 4 * sum(nbytes for *_, nbytes in pairs) <= log.nbytes + log.store.file.nbytes:
        return False

    def length(stretch: Stretch) -> float:
        return len(stretch.wirings) if tracing.is_distributed() else stretch.seconds

    a, b, _ = min((pair for pair in pairs if pair[2]), key=lambda p: length(p[0]) + length(p[1]))
    assert a.fed is not None and b.fed is not None
    dropped = _recomputable(a, b)
    checkpoint = {at: kept for at, kept in b.checkpoint.items() if at not in dropped}
    unused = set(dropped.values()).difference(checkpoint.values(), _fed_arrays(b))
    joined = Stretch(a.first)
    joined.wirings, joined.fed = a.wirings + b.wirings, a.fed + b.fed
    joined.sources = array.array("q", [*a.sources, *b.sources])
    joined.checkpoint, joined.held = a.checkpoint | checkpoint, a.held | (b.held - unused)
    joined.codes, joined.reads = a.codes | b.codes, a.reads + b.reads
    joined.finish()
    joined.seconds, joined.doubt = a.seconds + b.seconds, a.doubt or b.doubt
    at = log.stretches.index(a)
    log.stretches[at : at + 2] = [joined]
    for old in a, b:
        _release(log, old)
        for code in old.codes:
            code.readers -= 1
    return True


def _fed_arrays(stretch: Stretch) -> Iterable[Kept]:
    return (x for x in stretch.fed or () if type(x) is Kept)


def _release(log: Log, stretch: Stretch) -> None:
    held, checkpoint = stretch.held, stretch.checkpoint
    stretch.fed, stretch.held, stretch.checkpoint = None, set(), {}
    for kept in held:
        kept.readers -= 1
        if not kept.readers and kept not in log.open.held:
            log.store.drop(kept)
    for address in checkpoint:
        if address in log.checkpoints and log.checkpoints[address].lost:
            del log.checkpoints[address]


def _let_go_of_one(log: Log, must: bool) -> bool:
    """Let go of the oldest stretch of no interest. If it `must`, then of any at all."""
    if 2 * log.record_bytes > log.store.budgets.host and log.stretches[1:]:
        return False  # The record of what ran takes the room, and only forgetting frees that.
    whole = [stretch for stretch in log.stretches[:-1] if stretch.fed is not None]
    if not whole and must and log.open.wirings:
        whole = [log.open]
        log.begin_stretch()
    chosen, protected = None, list[Stretch]()
    for stretch, after in zip(whole, [*whole[1:], None]):
        near = [stretch, after] if after and after.first == stretch.end else [stretch]
        if not any(_outlasts(log, other, whole) for other in near):
            chosen = stretch
            break
        protected.append(stretch)
    if chosen is None and must and protected:
        chosen = min(protected, key=lambda stretch: (stretch.interest, -stretch.first))
    if chosen is None:
        return False
    log.own_bytes -= chosen.nbytes
    _release(log, chosen)
    log.own_bytes += chosen.nbytes
    return True


def _outlasts(log: Log, stretch: Stretch, whole: list[Stretch]) -> bool:
    """Whether it is one of the first in which something went bad, or has one of the top spikes."""
    if stretch.interest is None:
        stretch.interest = math.inf if _went_bad(log, stretch) else _largest_spike(log, stretch)
    if stretch.interest == math.inf:
        bad = [other for other in whole if other.interest == math.inf]
        return stretch in bad[: _MOST_BAD // 2] + bad[-_MOST_BAD // 2 :]
    rivals = [
        s for s in whole if s.interest is not None and stretch.interest < s.interest < math.inf
    ]
    return stretch.interest > _SPIKE and len(rivals) < _MOST_SPIKES


def _curves(log: Log, stretch: Stretch) -> list[np.ndarray]:
    """A stretch's scalars, by the code and the slot that they came from."""
    log.scalars.read()
    curves = collections.defaultdict[object, list[float]](list)
    for address, value in zip(*log.scalars.between(stretch.first << SHIFT, stretch.end << SHIFT)):
        code = stretch.wirings[(address >> SHIFT) - stretch.first].code
        curves[code, address & SLOT].append(value)
    return [np.array(values) for values in curves.values()]


def _went_bad(log: Log, stretch: Stretch) -> bool:
    """Whether a scalar became NaN or inf in it, or the next checkpoint is the first with more."""
    at = log.stretches.index(stretch)
    before, after = log.stretches[at - 1] if at else None, log.stretches[at + 1]

    def bad_curves(stretch: Stretch | None) -> int:
        return sum(not np.isfinite(c).all() for c in _curves(log, stretch)) if stretch else 0

    if bad_curves(stretch) > bad_curves(before):
        return True
    return _bad_arrays(log, after) > _bad_arrays(log, stretch)


def _bad_arrays(log: Log, stretch: Stretch) -> int:
    """How many arrays of its checkpoint hold NaN or inf, with NaN counted twice."""
    if (count := stretch.bad_arrays) is None:
        count = 0
        for kept in stretch.checkpoint.values():
            value = kept.array
            if (data := log.store.data(kept)) is not None and kept.kind:
                value = np.frombuffer(data, kept.kind.dtype)
            if value is not None and not (value is kept.array and value.is_deleted()):
                count += sum(map(bool, count_bad(value)))
        stretch.bad_arrays = None if stretch is log.open else count
    return count


def _largest_spike(log: Log, stretch: Stretch) -> float:
    largest = 0.0
    for curve in _curves(log, stretch):
        changes = np.abs(np.diff(curve[np.isfinite(curve)]))
        if changes.size > 2 and (usual := np.median(changes)):
            largest = max(largest, changes.max() / usual)
    return largest


def _forget_oldest(log: Log, goal: int) -> bool:
    """Remove every trace of the oldest stretch."""
    if len(log.stretches) < 2 or log.nbytes <= goal:
        return False
    log.before_forgetting()
    oldest = log.stretches.pop(0)
    log.own_bytes -= oldest.nbytes
    _release(log, oldest)
    log.scalars.forget_before(log.first << SHIFT)
    for code in oldest.codes:
        code.readers -= 1
        if not code.readers and code not in log.open.codes and log.codes.get(code.key) is code:
            del log.codes[code.key]
            log.own_bytes -= code.nbytes
            code.wirings.clear()
            code.derived.clear()
    for site, entries in list(log.barriers.items()):
        count = bisect.bisect_left(entries, log.first)
        del entries[:count]
        log.own_bytes -= 8 * count
        if not entries:
            del log.barriers[site]
    return True
