"""What the colour of a box says. Each tint has words too, so that colour is never alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..errors import ArgumentTypeError, UsageError
from ..graph import Body, Graph, Node, walk
from ._outline import is_literal
from ._view import Box

Costs = Mapping[Node, float] | Mapping[str, float] | Callable[[Node], float]
HealthScan = Callable[[], Mapping[Node, str]]  # "NaN", "inf" or "unknown" for each bad node.

# A hue for each style. The page mixes these with its own background, and files with white.
HUES = {
    "input": "#2e9e6b",
    "forward": "#3b82d6",
    "backward": "#d9822b",
    "plain": "#8a919c",
    "unknown": "#8a919c",
    "inf": "#d9a400",
    "NaN": "#e0364a",
    "cost": "#e0502f",
}
_DEVICE_HUES = ("#3b82d6", "#d9822b", "#2e9e6b", "#a05fd6", "#e0364a", "#19a7b5", "#d65fa8")


class Tint(NamedTuple):
    hue: str
    strength: float = 0.16
    note: str = ""


Painter = Callable[[Sequence[Box]], list[Tint]]


def phase_of(box: Box) -> str:
    """A group is backward or an input only if all of it is."""
    phases = {node.phase for node in box.members if node.stored is None or node is box.node}
    return phases.pop() if len(phases) == 1 else "forward"


def by_phase(boxes: Sequence[Box]) -> list[Tint]:
    return [Tint(HUES[phase_of(box)]) for box in boxes]


def devices_of(nodes: Sequence[Node]) -> list[str]:
    return sorted({node.device for node in nodes if node.device})


def by_device(graph: Graph) -> Painter:
    devices = devices_of(graph.nodes)

    def tint(box: Box) -> Tint:
        if len(here := devices_of(box.members)) != 1:
            return Tint(HUES["plain"], note=f"{len(here)} devices" if here else "")
        return Tint(_DEVICE_HUES[devices.index(here[0]) % len(_DEVICE_HUES)], 0.22, here[0])

    return lambda boxes: list(map(tint, boxes))


def by_health(health: HealthScan) -> Painter:
    def tint(box: Box, states: Mapping[Node, str]) -> Tint:
        nodes = [box.node] if box.node else box.members
        if not box.ends_cluster:
            nodes = list(walk(Body((), tuple(nodes), ()), libraries=False))
        found = [states.get(node) for node in nodes if node is box.node or not is_literal(node)]
        for state in "NaN", "inf", "unknown":
            if count := found.count(state):
                return Tint(HUES[state], 0.4, f"{state} in {count:,}" if nodes[1:] else state)
        return Tint(HUES["plain"], 0.08)

    def paint(boxes: Sequence[Box]) -> list[Tint]:
        states = health()
        return [tint(box, states) for box in boxes]

    return paint


def by_cost(graph: Graph, cost: Costs) -> Painter:
    """Each box's share of the total. The cost of a loop, branch or call includes its bodies'."""
    if isinstance(cost, Mapping):
        known = {key if isinstance(key, Node) else graph.node(key): x for key, x in cost.items()}
    elif callable(cost):
        known = {node: cost(node) for node in walk(graph.body)}
    else:
        raise ArgumentTypeError(
            "cost is a mapping from nodes or names to numbers, or a function of a node, "
            f"not {type(cost).__name__}."
        )
    costs = dict[Node, float]()
    for node in walk(graph.body):  # A body comes before the node that has it.
        inside = sum(costs[child] for body in node.bodies for child in body.nodes)
        costs[node] = _amount(node, known.get(node)) or inside
    total = sum(costs[node] for node in graph.body.nodes) or 1.0

    def paint(boxes: Sequence[Box]) -> list[Tint]:
        amounts = [0 if box.ends_cluster else sum(costs[n] for n in box.members) for box in boxes]
        most = max(amounts, default=0)
        return [
            Tint(HUES["cost"], 0.08 + 0.55 * math.sqrt(x / most), _percent(x / total))
            if x
            else Tint(HUES["plain"], 0.06)
            for x in amounts
        ]

    return paint


def _amount(node: Node, value: float | None) -> float:
    try:
        if 0 <= (amount := float(0 if value is None else value)) < math.inf:
            return amount
    except (TypeError, ValueError):
        pass
    raise UsageError(f"A cost is a finite number, 0 or more, but {node.name} has {value!r}.")


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"
