"""Telling where one step of a loop ends and the next begins, with or without barriers."""

from __future__ import annotations

import collections
from collections.abc import Callable

from .._call_sites import CallSite, PythonLoop
from .._segment import Segment, Step

BATCH = 256  # Small steps run together until they have this many operations.
MOST_SEGMENTS = 512  # Of one step, that history can find again.
# A loop that neither differentiates nor calls a jitted function may just be walking over layers.
# It counts as steps after this many iterations:
_ITERATIONS_IN_BLOCK, _ITERATIONS_IN_FUNCTION = 32, 64
_ITERATIONS_WHEN_NESTED, _ITERATIONS_WHEN_BUSY = 128, 4


class LoopVisit:
    """One pass through a loop, from entering it to leaving it."""

    __slots__ = ("barriers", "counted", "heavy", "iterations", "loop", "read", "start")

    def __init__(self, loop: PythonLoop, start: int, barriers: int) -> None:
        self.loop, self.start = loop, start
        self.barriers = barriers  # How many there had been when this iteration began.
        self.iterations: list[int] = []  # Where each began, until it is known to be counted.
        self.counted = self.heavy = self.read = False


def _block_depth(entry: CallSite, site: CallSite) -> int:
    """The depth of the block's own frame. A cell's lies below the shell that began the block."""
    shared = entry.stack.shared_depth(site.stack)
    names = "<module>", "<cell line"  # IPython 7 uses the second.
    cells = (i for i, f in enumerate(site.stack.frames) if f.code.co_name.startswith(names))
    return max(shared, max(cells, default=0))


class Steps:
    """Follows the user's Python loops through the sites of their operations."""

    def __init__(self, entry: CallSite, closed: Callable[[Step], None]) -> None:
        self._entry, self._closed = entry, closed
        self.number = self._start = self._barriers = 0
        self.open: collections.deque[Segment] = collections.deque(maxlen=MOST_SEGMENTS)
        self._runs: list[LoopVisit] = []
        self._with_barrier: set[PythonLoop] = set()
        self._has_barrier = False  # Whether one of the running loops is among those.
        self.idle: PythonLoop | None = None  # The innermost loop, if its iterations change nothing.
        self._recent: collections.deque[Step] = collections.deque(maxlen=MOST_SEGMENTS)
        self._depth = 0

    def current(self, end: int) -> Step:
        """The step that has not ended yet."""
        looped = any(run.counted for run in self._runs) or self._has_barrier
        return Step(self.number, self._start, end, looped, None, list(self.open))

    def move(
        self, site: CallSite, repeated: PythonLoop | None, position: int, pending: int
    ) -> bool:
        """Follow the program to `site`. Returns whether to cut the segment before it."""
        runs = self._runs
        if runs and repeated is runs[-1].loop and site.loops[-1] is repeated:
            return self._iterate(runs[-1], position, pending)
        self._depth = _block_depth(self._entry, site)
        loops = [loop for loop in site.loops if loop not in self._entry.loops]
        same = 0
        while same < min(len(runs), len(loops)) and runs[same].loop is loops[same]:
            same += 1
            if loops[same - 1] is repeated:
                break
        cut = False
        while len(runs) > same:
            if (left := runs.pop()).counted:
                self._end(position, True, None)
                cut |= left.heavy
        if runs and runs[-1].loop is repeated:
            cut |= self._iterate(runs[-1], position, pending)
        runs += [LoopVisit(loop, position, self._barriers) for loop in loops[same:]]
        self._note_barriers()
        return cut

    def _note_barriers(self) -> None:
        runs = self._runs
        self._has_barrier = any(run.loop in self._with_barrier for run in runs)
        self.idle = runs[-1].loop if self._has_barrier and not runs[-1].heavy else None

    def _iterate(self, run: LoopVisit, position: int, pending: int) -> bool:
        fenced, run.barriers = run.barriers != self._barriers, self._barriers
        if self._has_barrier:
            return run.heavy and not fenced
        if not run.counted:
            run.iterations.append(position)
            if not self._is_steps(run, position):
                return False
            run.counted = True
            for earlier in run.iterations[:-1]:
                self._end(earlier, True, None)
        self._end(position, True, None)
        return run.heavy or pending >= BATCH

    def _is_steps(self, run: LoopVisit, position: int) -> bool:
        iterations, outermost = len(run.iterations), run is self._runs[0]
        if run.heavy:
            return True
        if not outermost:
            if any(outer.heavy for outer in self._runs):
                run.iterations.clear()
            return iterations >= _ITERATIONS_WHEN_NESTED
        if iterations < _ITERATIONS_WHEN_BUSY:
            return False
        if run.loop.depth > self._depth:
            return iterations >= _ITERATIONS_IN_FUNCTION or position - run.start >= 16 * BATCH
        return iterations >= _ITERATIONS_IN_BLOCK or run.read or position - run.start >= BATCH

    def may_be_steps(self) -> bool:
        """Whether the innermost running loop is known to have steps, or is the outermost."""
        return len(self._runs) == 1 or any(run.counted for run in self._runs[-1:])

    def heavy_work(self) -> None:
        """A gradient or a jitted call: the innermost loop around the first of these has steps."""
        if self._runs and not any(run.heavy for run in self._runs):
            self._runs[-1].heavy = True
            self._note_barriers()

    def value_read(self) -> None:
        if self._runs:
            self._runs[0].read = True

    def barrier(self, site: CallSite | None, position: int) -> None:
        """End the step. The end of a cell has no site."""
        loops = [loop for loop in site.loops if loop not in self._entry.loops] if site else []
        if loops and not self._with_barrier.issuperset(loops):
            self._with_barrier.update(loops)
            self._note_barriers()
            if any(run.loop in loops for run in self._runs):
                self._renumber(loops[0])
        looped = bool(loops) or self.current(position).looped
        self._barriers += 1
        self._end(position, looped, site, even_if_empty=True)
        for run in self._runs:
            run.iterations.clear()
            run.counted = False

    def _renumber(self, loop: PythonLoop) -> None:
        """This loop has a barrier after all, so the iterations before it were not steps."""
        start = next(run.start for run in self._runs if run.loop is loop)
        for step in reversed(self._recent):
            if step.end > start:
                self.number = step.number
        for step in self._recent:
            step.number = min(step.number, self.number)

    def _end(
        self, position: int, looped: bool, site: CallSite | None, even_if_empty: bool = False
    ) -> None:
        if position <= self._start and not even_if_empty:
            return
        segments = list(self.open)
        if len(segments) != 1 or not segments[0].start <= self._start < position:
            segments = [s for s in segments if self._start - s.size < s.start < position]
        step = Step(self.number, self._start, position, looped, site, segments)
        for segment in segments:
            if segment.kept:
                segment.steps.append(step)
        while (
            self.open and (first := self.open[0]).pattern and first.start + first.size <= position
        ):
            self.open.popleft()
        self.number, self._start = self.number + 1, position
        self._recent.append(step)
        self._closed(step)
