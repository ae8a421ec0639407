"""Colouring a picture by health, which needs the values of a graph that has run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._values import count_bad, has_inf_or_nan
from ..graph import Graph, Missing, Node, Sources, Tensor
from ..replay import Replay, passing
from ._paint import HealthScan
from ._picture import Picture


def picture_of(graph: Graph, **options: Any) -> Picture:
    """A picture that can be coloured by health if the graph holds its inputs."""
    if graph.arguments is not None and not any(type(x) is Missing for x in graph.arguments):
        scan = lambda: bad_tensors(graph, Replay(graph.body, graph.arguments or ()))  # noqa: E731
        options["health"] = node_health(functools.cache(scan))
    return Picture(graph, Sources(graph), **options)


def bad_tensors(graph: Graph, replay: Replay) -> dict[Tensor, str]:
    """The tensors that hold "NaN" or "inf", and those whose values are "unknown"."""
    found = passing(replay, [t for node in graph.nodes for t in node.outputs], has_inf_or_nan)
    states = dict.fromkeys(found.untested, "unknown") | dict.fromkeys(found.passed, "inf")
    with_nan = passing(replay, found.passed, lambda tensor, value: count_bad(value).nan)
    return states | dict.fromkeys(with_nan.passed, "NaN")


def node_health(scan: Callable[[], dict[Tensor, str]]) -> HealthScan:
    """Each node gets the state of its worst output. Nothing is scanned until that is asked for."""

    def health() -> dict[Node, str]:
        worst_last = sorted(
            scan().items(), key=lambda item: ("unknown", "inf", "NaN").index(item[1])
        )
        return {tensor.node: state for tensor, state in worst_last}

    return health
