"""Choosing, among the recurrences behind an instruction, the one whose updates are the steps."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..._values import is_inexact
from .._call_sites import block_depth
from .._log import Log
from .._segment import SHIFT, SLOT
from . import _boundaries
from ._chains import Chains
from ._events import Rank, heavy_positions
from ._flow import DataFlow
from ._loops import CodeLoop, around, outermost
from ._run import LoggedRun

# A loop that neither differentiates, calls a jitted function nor has a barrier may be walking over
# a model's layers, and the flow of data cannot tell. Unless someone asks for its steps, it takes so
# many turns to count as a run: in the block itself, in a function, and within another loop.
_TURNS_IN_BLOCK, _TURNS_IN_FUNCTION, _TURNS_WHEN_NESTED = 4, 64, 128
_TURNS_DRAWN_WHOLE = 32  # The graph of a shorter one still shows them all.
_PATIENCE = 2000  # Entries with nothing new, after which a loop is taken to have shown all it has.
_MOST_TRIES = 256  # Lines of one loop that are tested for a recurrence.
_MOST_HANDOVERS = 100  # From the code of one loop to that of another, in one run.


class Located(NamedTuple):
    run: LoggedRun
    step: int
    is_evident: bool = True
    is_short: bool = False


class Runs:
    """It reads the step log, and remembers the runs that it has found there."""

    def __init__(self, log: Log) -> None:
        self.flow = DataFlow(log)
        self.chains = Chains(self.flow)
        self._handovers = 0

    def copy(self) -> Runs:
        """One that may be shown entries which will not stay in the log."""
        other = Runs(self.flow.log)
        other.chains.known.extend(map(dataclasses.replace, self.chains.known))
        return other

    def locate(self, position: int) -> Located | None:
        """The run and the step that an instruction belongs to, or whose result it read."""
        doubtful, unlooped = None, list[int]()
        for cluster in itertools.chain(self._clusters(position, unlooped), [unlooped]):
            if found := self._choose(cluster):
                run, anchor = found
                inside = not run.loops.isdisjoint(around(self.flow.site(position)))
                located = self._judged(run, run.step_at(position if inside else anchor))
                if located.is_evident:
                    self.chains.remember(run)
                    return located
                doubtful = doubtful or located
        return doubtful

    def unfinished_step(self, located: Located, position: int) -> int | None:
        """Where an instruction's turn began, if the loop was left before that turn's update."""
        run, last = located.run, located.run.anchors[-1]
        if located.step + 1 < len(run) or position <= last or not self.flow.log.has(last):
            return None
        turns = _boundaries.turns(self.flow, last, position)
        starts = (at for at, loop in turns if loop in run.loops)
        return next((at for at in starts if self.flow.site(at).caller is run.opening), None)

    def training_behind(self, position: int) -> Located | None:
        """The step of a differentiated run whose result an instruction read, however indirectly."""
        for positions in itertools.islice(self.flow.ancestors(position), 10 * _PATIENCE):
            for at in positions:
                if self.flow.event(at).rank is Rank.GRADIENT:
                    return self.locate(at)
        return None

    def locate_latest(self, start: int, end: int) -> Located | None:
        """The run that the instructions in a range ended with, by the weightiest of the last."""
        flow, best = self.flow, None
        for number in range(end - 1 >> SHIFT, (start >> SHIFT) - 1, -1)[:_PATIENCE]:
            code = flow.code(base := number << SHIFT)
            last = min(len(code.sites), end - base) - 1
            for at in (last, *reversed(heavy_positions(code))):
                if start <= base + at < end and code.pattern.instructions[at].slots:
                    event = flow.event(base + at)
                    weight = event.rank, outermost(event.loops) is not None
                    if best is None or weight > best[0]:
                        best = weight, base + at
            if best and best[0][0] is Rank.GRADIENT:
                break
        return best and (self.locate(best[1]) or Located(self.chains.lone(best[1]), 0, False))

    def _clusters(self, position: int, unlooped: list[int]) -> Iterator[list[int]]:
        """The ancestors of an instruction, nearest first, by the outermost loop that they are in.

        Those in no loop are each on their own if they are heavy, and else go to `unlooped`.
        """
        cluster: list[int] = []
        owner: Hashable = None
        stale = 0
        for positions in self.flow.ancestors(position):
            stale = 0 if positions else stale + 1
            if stale == _PATIENCE and cluster:
                yield cluster
                cluster = []
            for ancestor in positions:
                event = self.flow.event(ancestor)
                if (home := outermost(event.loops) or (event.rank and event.key)) is Rank.PLAIN:
                    unlooped += [ancestor][: _MOST_TRIES - len(unlooped)]
                    continue
                if home != owner and cluster:
                    yield cluster
                    cluster = []
                owner = home
                cluster.append(ancestor)
                if event.rank is Rank.GRADIENT and self._spans_its_loops(ancestor):
                    yield [ancestor]  # Nothing further back can outrank it.
        yield cluster

    def _spans_its_loops(self, position: int) -> bool:
        run = self.chains.remember(self.chains.through(position))
        return len(run) > 1 and not run.restarts

    def _choose(self, cluster: Sequence[int]) -> tuple[LoggedRun, int] | None:
        """A run among those of one outermost loop, and the update by which it was found."""
        if not cluster:
            return None
        events = {position: self.flow.event(position) for position in cluster}
        heavy = {(e.key, e.loops): at for at, e in reversed(events.items()) if e.rank}
        found = self._chains([at for at in heavy.values() if events[at].rank is Rank.GRADIENT])
        if not found:
            jitted = [at for at in heavy.values() if events[at].rank is Rank.JITTED]
            found = self._chains(
                [*jitted, *self._recurrences([at for at in cluster if not events[at].rank])]
            )
            found.sort(
                key=lambda pair: (-pair[0].event.rank, not _has_floats(pair[0]), -len(pair[0]))
            )
        runs = [run for run, _ in found]
        best = next((pair for pair in found if not any(_is_within(pair[0], r) for r in runs)), None)
        if best and (not best[0].restarts or self._judged(best[0], 0).is_evident):
            return self._with_earlier_loops(best[0]), best[1]
        nearest = max(heavy.values(), default=cluster[0])
        if (loop := self._loop_of_turns(nearest)) and len(
            run := self.chains.turns_of(nearest, loop)
        ) > 1:
            return run, nearest
        if heavy and not best:
            lone = max(heavy.values(), key=lambda at: (events[at].rank, at))
            run = self.chains.through(lone)
            return self._with_earlier_loops(run) if run.event.loops else run, lone
        return best

    def _chains(self, positions: Sequence[int]) -> list[tuple[LoggedRun, int]]:
        found = [(self.chains.through(at), at) for at in sorted(positions, reverse=True)]
        return [pair for pair in found if len(pair[0]) > 1]

    def _recurrences(self, positions: Sequence[int]) -> Iterator[int]:
        """For each innermost loop, the first of its lines that comes round on its own results."""
        flow, lines = self.flow, dict[Hashable, dict[Hashable, int]]()
        for position in positions:
            event = flow.event(position)
            lines.setdefault(event.loops[-1:], {}).setdefault(event.key, position)

        def order(position: int) -> tuple[bool, list[int]]:
            floats = any(
                is_inexact(getattr(x, "dtype", None)) for x in flow.instruction(position).op.outs
            )
            return not floats, [frame.offset for frame in flow.site(position).stack.frames]

        for latest in lines.values():
            recurring = filter(self._recurs, sorted(latest.values(), key=order)[:_MOST_TRIES])
            yield from itertools.islice(recurring, 1)

    def _recurs(self, position: int) -> bool:
        flow, event = self.flow, self.flow.event(position)
        if self.chains.previous(position) is not None:
            return True
        later = itertools.islice(flow.events_after(position, event), _MOST_TRIES)
        explored: dict[int, int] = {}
        return any(flow.latest_behind(b, event.state, position, position, explored) for b in later)

    def _loop_of_turns(self, position: int) -> CodeLoop | None:
        """With nothing carried: the loop with a barrier, around the heavy work, or outermost."""
        event, entered = self.flow.event(position), around(self.flow.code(position).entry)
        loops = [loop for loop in event.loops if loop.is_shown and loop not in entered]
        if fenced := [loop for loop in loops if self._has_barrier(loop)]:
            return fenced[-1]
        users = [loop for loop in loops if loop.is_users]
        return (users or loops)[-1] if event.rank and loops else next(iter(users), None)

    def _has_barrier(self, loop: CodeLoop) -> bool:
        return any(_boundaries.is_barrier_of(site, loop) for site in self.flow.log.barriers)

    def _with_earlier_loops(self, run: LoggedRun) -> LoggedRun:
        """Join a run to the one whose state it took over, such as that of an earlier cell."""
        flow, first = self.flow, run.anchors[0]
        if run.forgotten or self._handovers > _MOST_HANDOVERS or not flow.log.has(first):
            return run
        event, instruction = flow.event(first), flow.instruction(first)
        links = map(flow.entry(first).made_by, (instruction.operands[i] for i in event.state))
        known = [at for at in links if at and flow.log.has(at)]
        counts = collections.Counter(at >> SHIFT for at in sorted(known))
        if not counts:
            return run
        ((number, _),) = counts.most_common(1)  # The entry that made most of the state.
        maker = flow.maker(max(at for at in known if at >> SHIFT == number))
        own = [loop for loop in event.loops if loop in run.loops] or event.loops
        if outermost(tuple(own)) in around(flow.site(maker)):
            return run
        self._handovers += 1
        try:
            earlier = self.locate(maker)
        finally:
            self._handovers -= 1
        if not (earlier and _hands_over(earlier.run, run)):
            return run
        joined = earlier.run.first_steps(earlier.step - earlier.run.forgotten + 1)
        if joined.starts[-1] >= run.starts[0] or joined.anchors[-1] >= first:
            return run
        joined.starts += run.starts
        joined.anchors += run.anchors
        joined.event, joined.loops = run.event, joined.loops | run.loops
        joined.inner, joined.opening, joined.start_is_guess = run.inner, run.opening, False
        return joined

    def _judged(self, run: LoggedRun, step: int) -> Located:
        if len(run) < 2:
            return Located(run, step, False)
        rank, loops = run.event.rank, sorted(run.loops, key=lambda loop: loop[:2])
        shown = [loop for loop in loops if loop.is_shown]
        if rank is Rank.GRADIENT or (rank and shown) or any(map(self._has_barrier, shown)):
            return Located(run, step)
        if not (users := [loop for loop in loops if loop.is_users]):
            return Located(run, step, False)
        last = run.anchors[-1]
        in_block = users[0].depth <= block_depth(self.flow.code(last).entry, self.flow.site(last))
        was_cut = run.anchors[0] & ~SLOT != last & ~SLOT
        fewest = _TURNS_IN_BLOCK if in_block else _TURNS_IN_FUNCTION
        fewest = _TURNS_WHEN_NESTED if self._is_nested(run) else fewest
        return Located(run, step, len(run) >= fewest, len(run) < _TURNS_DRAWN_WHOLE and not was_cut)

    def _is_nested(self, run: LoggedRun) -> bool:
        """Whether it restarts within a loop of the same block."""
        entered = around(self.flow.code(run.anchors[-1]).entry)
        return run.restarts and outermost(run.event.loops) not in entered

    def before_forgetting(self) -> None:
        """Number the steps of the latest run while its first entries are still there."""
        log = self.flow.log
        self.locate_latest(log.first << SHIFT, log.end << SHIFT)
        self.chains.forget_before(log.stretches[1].first << SHIFT)


def _has_floats(run: LoggedRun) -> bool:
    return any(is_inexact(dtype) for _, dtype in run.event.types)


def _is_within(run: LoggedRun, other: LoggedRun) -> bool:
    """Whether `run` is short-lived: it begins and ends within one step of `other`."""
    loops = run.event.loops
    own = min((loops.index(loop) for loop in run.loops if loop in loops), default=len(loops))
    if not _has_floats(other) or other.loops.isdisjoint(loops[:own]):
        return False
    first, last = (bisect.bisect(other.anchors, run.anchors[i]) for i in (0, -1))
    return last - first < 2


def _hands_over(earlier: LoggedRun, later: LoggedRun) -> bool:
    """Whether two runs have the same kind of state."""
    ours, theirs = later.event, earlier.event
    is_loop = theirs.rank is Rank.GRADIENT or (len(earlier) > 1 and bool(earlier.loops))
    same = (ours.rank is Rank.GRADIENT) == (theirs.rank is Rank.GRADIENT) and earlier.is_carried
    shared = len(ours.types & theirs.types)
    return is_loop and same and 2 * shared >= min(len(ours.types), len(theirs.types)) and shared > 0
