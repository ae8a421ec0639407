"""Timing each node by itself."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._progress import report
from ..errors import ToolkitError
from ..graph import (
    CONSTANT,
    IDENTITY,
    Call,
    Loop,
    Missing,
    Node,
    PureNode,
    is_callback,
    missing_outputs,
)
from ..replay import Replay, run_step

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
    by_form: dict[Any, float] = {}
    with replay.replaying():
        idle = _best(
            lambda x: replay.place.launch("idle", lambda a: -a[0], x),
            [jax.device_put(np.float32(0))],
        )
        for run, step in _steps(replay):
            if step.node in wanted and step.node not in found:
                report("Timing nodes", step.position, len(run.plan.steps))
                key = step.form, run.place.spread
                if (seconds := by_form.get(key) or _time(run, step)) is not None:
                    by_form[key] = seconds
                    found[step.node] = Timing(seconds, max(seconds - idle, 0.0))
    return found


def _steps(replay: Replay) -> Iterator[tuple[Replay, PureNode]]:
    """Each step that does work, with its run. A loop's are those of its first trip."""
    for step in replay.plan.steps:
        node = step.node
        if node.op in (CONSTANT, IDENTITY) or is_callback(node):
            continue
        if node.inner and not (isinstance(node.inner, Call) and node.inner.library):
            try:
                if not isinstance(node.inner, Loop) or replay.iterations(node):
                    yield from _steps(replay.enter(node))
            except ToolkitError:  # Which way it went is unavailable.
                continue
        yield replay, step


def _time(replay: Replay, step: PureNode) -> float | None:
    args = replay.fetch(step.inputs)
    if any(isinstance(x, Missing) for x in args) or any(missing_outputs(step, args)):
        return None
    with replay.place.settings.on_device_of(step.node):
        args = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in args]
    run = functools.partial(
        replay.place.launch, step.form, functools.partial(run_step, step), node=step.node
    )
    try:
        for tensor, value in zip(
            step.outputs, run(args)
        ):  # It compiles, and later nodes read these.
            replay.keep(tensor, value)
        return _best(run, args)
    except (ToolkitError, jax.errors.JaxRuntimeError):  # The node fails, or could not be saved.
        return None


def _best(run: Callable[[Any], Any], args: Any) -> float:
    times: list[float] = []
    jax.block_until_ready(args)
    while len(times) < 2 or (len(times) < REPEATS and min(times) < _ENOUGH):
        start = time.perf_counter()
        jax.block_until_ready(run(args))
        times.append(time.perf_counter() - start)
    return min(times)
