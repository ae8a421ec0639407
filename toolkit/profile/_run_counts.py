"""How many times each node runs."""

from __future__ import annotations

import collections
from typing import Any, Protocol

from .._compat.meshes import Manual
from ..errors import ToolkitError
from ..graph import Body, Branch, Loop, Node, walk
from ._cost import Sizes, cost_of

_MOST_VISITS = 1000  # Trips and branches that are replayed to see where the run went.


class Course(Protocol):
    """A real run of a body, which knows its branches and trips. A debugger's replay is one."""

    body: Body

    def iterations(self, node: Node) -> int: ...

    def enter(self, node: Node, trip: int = 0) -> Any: ...


class Runs:
    """`counts` for every node, and `notes` on those whose bodies' counts are assumed."""

    def __init__(self, body: Body, sizes: Sizes, course: Course | None) -> None:
        self.counts: collections.Counter[Node] = collections.Counter()
        self.notes: dict[Node, str] = {}
        self._sizes, self._visits = sizes, _MOST_VISITS
        self._count(body, 1, course)

    def _count(self, body: Body, times: int, course: Course | None) -> None:
        for node in body.nodes:
            self.counts[node] += times
            if node.inner:
                try:
                    visits = self._follow(node, course if _varies(node) else None)
                except ToolkitError:  # Where it went depends on a value that is unavailable.
                    visits = self._follow(node, None)
                for inner, repeats, inside in visits:
                    self._count(inner, times * repeats, inside)

    def _follow(self, node: Node, course: Course | None) -> list[tuple[Body, int, Course | None]]:
        """The bodies that one run of a node runs, and how often."""
        inner, inside = node.inner, course and course.enter(node)
        if isinstance(inner, Branch):
            if inside:
                return [(inside.body, 1, inside)]
            self.notes[node] = "is counted by its costliest branch"
            return [(max(inner.bodies, key=self._weight), 1, None)]
        if not isinstance(inner, Loop):
            shards = Manual.of(node.params).size if node.op == "shard_map" else 1
            return [(node.bodies[0], shards, inside)]
        if inner.test and not course:
            self.notes[node] = "is counted as one trip, as only a run can tell how many it makes"
            return [(body, 1, None) for body in inner.bodies]
        trips = course.iterations(node) if course else self._sizes.of(inner.length)
        tests = [(inner.test, trips + 1, None)] if inner.test else []
        if not (course and trips and any(map(_varies, inner.body.nodes))):
            return [*tests, (inner.body, trips, None)]
        if trips > self._visits:
            self.notes[node] = "is counted as if every trip went the way of its first"
            return [*tests, (inner.body, trips, inside)]
        self._visits -= trips
        return [*tests, *((inner.body, 1, course.enter(node, trip)) for trip in range(trips))]

    def _weight(self, body: Body) -> tuple[int, int]:
        counts = Runs(body, self._sizes, None).counts
        costs = [cost_of(node, self._sizes) * n for node, n in counts.items() if not node.inner]
        return sum(c.flops + c.transcendentals for c in costs), sum(c.bytes for c in costs)


def _varies(node: Node) -> bool:
    """Whether values decide what runs in a node."""
    inners = (n.inner for n in (node, *(n for body in node.bodies for n in walk(body))))
    return any(isinstance(x, Branch) or (isinstance(x, Loop) and x.test) for x in inners)
