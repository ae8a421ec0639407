"""A series within one step, such as a whole loop in a `scan`. Its plot is across the iterations."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...analysis import is_loss_name
from ...graph import Graph, Loop, Tensor, is_float
from ...replay import Recording, Replay, loops_around
from ._curves import RunCurve, short_name
from ._finding import Named
from ._reading import on_host, read_once
from ._reductions import Reduction
from ._series import Series, Track


def has_iterations(tensor: Tensor) -> bool:
    """Whether it is inside a loop, or is what a `scan` stacked."""
    loop = tensor.node.inner
    return bool(loops_around(tensor.node)) or (
        isinstance(loop, Loop) and tensor.slot >= loop.carries
    )


def series_within(
    graph: Graph, replay: Replay, title: str, named: Named, reduce: Reduction
) -> Series:
    tracks = {}
    with replay.replaying():
        for name, tensor in named.tensors.items():
            value = read_once(graph, replay, tensor, name in named.gradients)
            tracks[name] = Track.of({0: on_host(reduce.over_loops(tensor)(value))})
    is_looped = all(
        loops_around(tensor.node) or (has_iterations(tensor) and not reduce.fn)
        for tensor in named.tensors.values()
    )
    return Series(
        title, tracks, np.zeros(1, int), reduce.name, _is_group=named.is_group, _is_looped=is_looped
    )


def stacked_curves(recording: Recording) -> Iterator[tuple[str, RunCurve]]:
    """The results in which a `scan` stacked one number for each iteration."""
    graph = recording.graph
    for tensor, value in zip(graph.outputs, recording.results):
        if has_iterations(tensor) and len(tensor.shape) == 1 and is_float(tensor):
            name, steps = short_name(graph, tensor), np.arange(tensor.shape[0])
            inside = tensor.node.bodies[-1].results[tensor.slot]
            series = Series(name, {name: Track(steps, on_host(value))}, steps)
            yield name, RunCurve.of(series, inside.loss is inside or is_loss_name(name))
