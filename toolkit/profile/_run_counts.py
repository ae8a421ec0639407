"""How many times each node runs."""

from __future__ import annotations

import collections
import functools

from ..errors import ToolkitError
from ..graph import Body, Branch, Loop, Node, walk
from ..replay import Replay
from ._cost import Sizes, cost_of, shard_count

_MOST_VISITS = 1000  # Iterations and branches that are replayed to see where the run went.


class RunCounts:
    """`counts` for every node, and `notes` on those whose bodies' counts are assumed.

    Given a replay, it counts the iterations and branches that the run took.
    """

    def __init__(self, body: Body, sizes: Sizes, replay: Replay | None) -> None:
        self.counts: collections.Counter[Node] = collections.Counter()
        self.notes: dict[Node, str] = {}
        self._sizes, self._visits = sizes, _MOST_VISITS
        self._varies = functools.cache(_varies)
        self._count(body, 1, replay)

    def _count(self, body: Body, times: int, replay: Replay | None) -> None:
        for node in body.nodes:
            self.counts[node] += times
            if node.inner:
                try:
                    visits = self._follow(node, replay if self._varies(node) else None)
                except ToolkitError:  # Where it went depends on a value that is unavailable.
                    visits = self._follow(node, None)
                for inner, repeats, inside in visits:
                    self._count(inner, times * repeats, inside)

    def _follow(self, node: Node, replay: Replay | None) -> list[tuple[Body, int, Replay | None]]:
        """The bodies that one run of a node runs, and how often."""
        inner, inside = node.inner, replay and replay.enter(node)
        if isinstance(inner, Branch):
            if inside:
                return [(inside.body, 1, inside)]
            self.notes[node] = "is counted by its costliest branch"
            return [(max(inner.bodies, key=self._weight), 1, None)]
        if not isinstance(inner, Loop):
            return [(node.bodies[0], shard_count(node), inside)]
        if inner.test and not replay:
            self.notes[node] = (
                "is counted as one iteration, as only a run can tell how many it makes"
            )
            return [(body, 1, None) for body in inner.bodies]
        count = replay.iterations(node) if replay else self._sizes.of(inner.length)
        tests = [(inner.test, count + 1, None)] if inner.test else []
        if not (replay and count and any(map(self._varies, inner.body.nodes))):
            return [*tests, (inner.body, count, None)]
        if count > self._visits:
            self.notes[node] = "is counted as if every iteration went the way of its first"
            return [*tests, (inner.body, count, inside)]
        self._visits -= count
        return [*tests, *((inner.body, 1, replay.enter(node, i)) for i in range(count))]

    def _weight(self, body: Body) -> tuple[int, int]:
        counts = RunCounts(body, self._sizes, None).counts
        costs = [cost_of(node, self._sizes) * n for node, n in counts.items() if not node.inner]
        return sum(c.flops + c.transcendentals for c in costs), sum(c.bytes for c in costs)


def _varies(node: Node) -> bool:
    """Whether values decide what runs in a node."""
    inners = (n.inner for n in (node, *(n for body in node.bodies for n in walk(body))))
    return any(isinstance(x, Branch) or (isinstance(x, Loop) and x.test) for x in inners)
