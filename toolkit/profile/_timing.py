"""Timing each node by itself."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Container, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from .._compat import Value
from .._progress import report
from ..errors import ToolkitError
from ..graph import CONSTANT, IDENTITY, Loop, Missing, Node, PureNode, missing_outputs
from ..replay import Replay

REPEATS = 5
_ENOUGH = 0.05  # Seconds. A node that takes this long is not repeated.

_measured: weakref.WeakKeyDictionary[Replay, dict[Node, Timing]] = weakref.WeakKeyDictionary()


class Timing(NamedTuple):
    """Seconds for one run of a node: in all, and without the cost of launching any program."""

    exec_time: float
    op_time: float


def timings(replay: Replay, wanted: Container[Node]) -> dict[Node, Timing]:
    """Times for those of the `wanted` nodes that ran and can run again. They are kept."""
    found = _measured.setdefault(replay, {})
    by_structure: dict[Hashable, float] = {}
    with replay.replaying():
        idle = _best(
            lambda x: replay.context.launch("idle", lambda a: -a[0], x),
            [jax.device_put(np.float32(0))],
        )
        for run, pure in _working_nodes(replay):
            if pure.node in wanted and pure.node not in found:
                report("Timing nodes", pure.position, len(run.pure.nodes))
                key = pure.structure_key, run.context.spread
                if (seconds := by_structure.get(key) or _time(run, pure)) is not None:
                    by_structure[key] = seconds
                    found[pure.node] = Timing(seconds, max(seconds - idle, 0.0))
    return found


def _working_nodes(replay: Replay) -> Iterator[tuple[Replay, PureNode]]:
    """Each node that does work, with its run. A loop's are those of its first iteration."""
    for pure in replay.pure.nodes:
        node = pure.node
        if node.op in (CONSTANT, IDENTITY) or node.is_callback:
            continue
        if node.inner and not node.is_library_call:
            try:
                if not isinstance(node.inner, Loop) or replay.iterations(node):
                    yield from _working_nodes(replay.enter(node))
            except ToolkitError:  # Which way it went is unavailable.
                continue
        yield replay, pure


def _time(replay: Replay, pure: PureNode) -> float | None:
    args = replay.fetch(pure.inputs)
    if any(isinstance(x, Missing) for x in args) or any(missing_outputs(pure, args)):
        return None
    with replay.settings.on_device_of(pure.node):
        args = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in args]
    run = functools.partial(replay.context.run, pure)
    try:
        # The first run compiles, and later nodes read what it gives.
        for tensor, value in zip(pure.outputs, run(args)):
            replay.keep(tensor, value)
        return _best(run, args)
    except (ToolkitError, jax.errors.JaxRuntimeError):  # The node fails, or could not be saved.
        return None


def _best(run: Callable[[list[Value]], object], args: list[Value]) -> float:
    times: list[float] = []
    jax.block_until_ready(args)
    while len(times) < 2 or (len(times) < REPEATS and min(times) < _ENOUGH):
        start = time.perf_counter()
        jax.block_until_ready(run(args))
        times.append(time.perf_counter() - start)
    return min(times)
