"""Cutting a segment where a loop turns, so that the next one is like it and shares its program.

This is about speed alone. Steps are found afterwards, from the flow of data.
"""

from __future__ import annotations

from .._call_sites import CallSite, PythonLoop, block_depth

BATCH = 256  # Small iterations run together until they have this many operations.
# A loop that neither differentiates nor calls a jitted function may be walking over layers, which
# are best fused. It is cut only after this many iterations: in the block, in a function, or nested.
_IN_BLOCK, _IN_FUNCTION, _WHEN_NESTED = 4, 64, 128


class _Visit:
    """One pass through a loop, from entering it to leaving it."""

    __slots__ = ("heavy", "iterations", "longest", "loop", "start", "turned", "wait")

    def __init__(self, loop: PythonLoop, start: int, wait: int) -> None:
        self.loop, self.start, self.wait = loop, start, wait
        self.iterations, self.heavy = 0, False
        self.turned, self.longest = start, 0  # Where the last iteration ended, and the most ops.


class Cuts:
    """Follows the user's Python loops through the sites of their operations."""

    def __init__(self, entry: CallSite) -> None:
        self._entry = entry
        self._visits: list[_Visit] = []
        self._with_barrier: set[PythonLoop] = set()
        self._has_barrier = False  # Whether one of the running loops is among those.
        self._fenced = False  # Whether there has been a barrier since a loop last turned.
        self.idle: PythonLoop | None = None  # The innermost loop, if its iterations change nothing.

    def move(
        self, site: CallSite, repeated: PythonLoop | None, position: int, pending: int
    ) -> bool:
        """Follow the program to `site`. Returns whether to cut the segment before it."""
        visits = self._visits
        if visits and repeated is visits[-1].loop and site.loops[-1] is repeated:
            return self._iterate(visits[-1], position, pending)
        loops = [loop for loop in site.loops if loop not in self._entry.loops]
        same = 0
        while same < min(len(visits), len(loops)) and visits[same].loop is loops[same]:
            same += 1
            if loops[same - 1] is repeated:
                break
        cut = any(left.heavy and left.iterations for left in visits[same:])
        del visits[same:]
        if visits and visits[-1].loop is repeated:
            cut |= self._iterate(visits[-1], position, pending)
        for loop in loops[same:]:
            in_function = not visits and loop.depth > block_depth(self._entry, site)
            wait = _WHEN_NESTED if visits else _IN_FUNCTION if in_function else _IN_BLOCK
            visits.append(_Visit(loop, position, wait))
        self._note_barriers()
        return cut

    def _note_barriers(self) -> None:
        visits = self._visits
        self._has_barrier = any(visit.loop in self._with_barrier for visit in visits)
        self.idle = visits[-1].loop if self._has_barrier and not visits[-1].heavy else None

    def _iterate(self, visit: _Visit, position: int, pending: int) -> bool:
        visit.iterations += 1
        if visit.heavy:
            fenced, self._fenced = self._fenced, False
            return not fenced
        length, visit.turned = position - visit.turned, position
        if length > visit.longest and visit.iterations > 1:
            visit.longest = length
        # Where some iterations do more, cutting after one of those keeps the segments alike.
        if self._has_barrier or pending < BATCH or (length < visit.longest and pending < 4 * BATCH):
            return False
        visit.longest = length
        if visit is not self._visits[0]:
            return visit.iterations >= visit.wait and not any(v.heavy for v in self._visits)
        is_long = visit.iterations >= _IN_BLOCK and position - visit.start >= 16 * BATCH
        return visit.iterations >= visit.wait or is_long

    def may_be_steps(self) -> bool:
        """Whether the innermost running loop is the outermost too, or has gone on for long."""
        visits = self._visits
        return len(visits) == 1 or any(v.heavy or v.iterations >= v.wait for v in visits[-1:])

    def is_heavy(self, loop: PythonLoop | None) -> bool:
        return any(visit.heavy and visit.loop is loop for visit in self._visits)

    def heavy_work(self) -> bool:
        """A gradient or a jitted call: the innermost loop around the first is cut at each turn.

        It returns whether this is that first one.
        """
        if is_first := bool(self._visits) and not any(visit.heavy for visit in self._visits):
            self._visits[-1].heavy = True
            self._note_barriers()
        return is_first

    def barrier(self, site: CallSite) -> None:
        """A loop that has a barrier needs no other cuts."""
        self._fenced = bool(self._visits)
        if not self._with_barrier.issuperset(site.loops):
            self._with_barrier.update(site.loops)
            self._note_barriers()
