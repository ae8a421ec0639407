"""Steps as JAX functions that have no effects.

None stands for a value that cannot be had, such as a callback's result. What reads it is left out
of the program and gives None too, so nothing ever runs on a made-up value.
`missing_outputs` says why.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat.meshes import Manual
from .._values import is_inexact
from ..graph import (
    IDENTITY,
    Branch,
    Call,
    Loop,
    Loss,
    Missing,
    Node,
    PureBody,
    PureNode,
    Tensor,
    apply_node,
    is_callback,
    is_error_if,
    is_ref,
    missing_outputs,
    moving,
    switch,
    with_state,
)

Flags = list[Any] | None  # Vectors that say which tensors hold NaN or inf, as `watched` lists them.


def _settings_of(node: Node) -> contextlib.AbstractContextManager[Any]:
    return node.context.manager if node.context else contextlib.nullcontext()


def known(values: Iterable[Any]) -> list[Any]:
    """The values, with None for each that is `Missing`."""
    return [None if isinstance(x, Missing) else x for x in values]


def _without(lost: Iterable[Loss], values: Iterable[Any]) -> list[Any]:
    return [None if reason else x for reason, x in zip(lost, values)]


def watched(step: PureNode) -> list[Tensor]:
    """The tensors inside a step that can be NaN or inf, apart from those in libraries' calls."""
    if getattr(step.node.inner, "library", False):
        return []
    return [tensor for plan in step.plans for tensor in _watched_in(plan)]


def _watched_in(plan: PureBody) -> list[Tensor]:
    inside = (tensor for step in plan.steps for tensor in (*watched(step), *step.outputs))
    return [tensor for tensor in (*plan.parameters, *inside) if is_inexact(tensor.dtype)]


def _flag(tensors: Iterable[Tensor], values: Iterable[Any], flags: Flags) -> None:
    if flags is not None:
        flags += [
            ~jnp.isfinite(x).all()[None] for t, x in zip(tensors, values) if is_inexact(t.dtype)
        ]


def joined(flags: Flags) -> Any:
    return jnp.concatenate(flags) if flags else np.zeros(0, bool)


def run_steps(steps: Iterable[PureNode], values: dict[Tensor, Any], flags: Flags = None) -> None:
    for step in steps:
        results = run_step(step, [values[tensor] for tensor in step.inputs], flags)
        values.update(zip(step.outputs, results))
        _flag(step.outputs, results, flags)


def _run_plan(plan: PureBody, args: Sequence[Any], flags: Flags, *more: Tensor) -> list[Any]:
    values = dict(zip(plan.parameters, args))
    _flag(plan.parameters, args, flags)
    run_steps(plan.steps, values, flags)
    return [values[tensor] for tensor in (*plan.results, *more)]


def run_step(step: PureNode, args: Sequence[Any], flags: Flags = None) -> Sequence[Any]:
    """A step's outputs. Anything with a body is meant to be traced."""
    node, inner = step.node, step.node.inner
    if node.stored is not None and not inner:
        return known(node.stored)
    if node.op == IDENTITY:
        return args
    if not inner:
        if is_callback(node) or any(x is None for x in args):
            return [None] * len(step.outputs)
        # These two need to know which values vary between shards, which replay does not track.
        if node.op == "pvary":
            return args
        if node.op == "psum_invariant":
            return [lax.psum(x, node.params["axes"]) for x in args]
        return _run_on_refs(step, args) if node.effectful else apply_node(node, args)
    lost = missing_outputs(step, args)
    if all(lost) and flags is None:
        return [None] * len(lost)
    with _settings_of(node):
        if isinstance(inner, Loop):
            return _run_loop(step, inner, _steady(step, args), flags)
        if isinstance(inner, Branch):
            return _run_branch(step, args, lost, flags)
        if node.op == "shard_map":
            return _run_shard_map(step, args, flags)
        assert isinstance(inner, Call)
        return _run_plan(step.plans[0], args, None if inner.library else flags)


def _run_on_refs(step: PureNode, args: Sequence[Any]) -> Sequence[Any]:
    node = step.node
    if node.op == "freeze" or any(map(is_ref, node.outputs)):
        empty = (jnp.zeros(t.shape, t.dtype) for t in node.outputs)  # A ref that has no value yet.
        return [*args, *args][: len(step.outputs)] or list(empty)
    copies = [jax.new_ref(jnp.array(x)) if is_ref(t) else x for t, x in zip(node.inputs, args)]
    return [*apply_node(node, copies), *(copies[i][...] for i in step.writes)]


def _run_branch(
    step: PureNode, args: Sequence[Any], lost: Sequence[Loss], flags: Flags
) -> Sequence[Any]:
    sizes = [0 if flags is None else len(_watched_in(plan)) for plan in step.plans]

    def branch(which: int, *args: Any) -> tuple[list[Any], Any]:
        own: Flags = None if flags is None else [np.zeros(sum(sizes[:which]), bool)]
        results = _without(lost, _run_plan(step.plans[which], args, own))
        return results, joined(own and [*own, np.zeros(sum(sizes[which + 1 :]), bool)])

    if is_error_if(step.node):
        results, found = branch(0, *args[1:])
    else:
        branches = [functools.partial(branch, which) for which in range(len(sizes))]
        results, found = switch(step.node, branches, args)
    if flags is not None:
        flags.append(found)
    return results


def _run_shard_map(step: PureNode, args: Sequence[Any], flags: Flags) -> Sequence[Any]:
    params, manual = step.node.params, Manual.of(step.node.params)

    def local(*args: Any) -> tuple[list[Any], Any]:
        own: Flags = None if flags is None else []
        results = _run_plan(step.plans[0], args, own)
        return results, lax.psum(joined(own).astype(np.int32), manual.axes) > 0 if own else None

    out_specs = [*params["out_specs"], *(params["in_specs"][i] for i in step.writes)]
    results, found = manual.map(local, tuple(params["in_specs"]), (out_specs, jax.P()))(*args)
    if flags is not None and found is not None:
        flags.append(found)
    return results


def _steady(step: PureNode, args: Sequence[Any]) -> list[Any]:
    """A loop's inputs, without the parts of its state that some trip loses."""
    lost, ends = missing_outputs(step, args), moving(step)
    return with_state(step, args, [None if lost[j] else args[i] for i, j in ends.items()])


def _run_loop(step: PureNode, loop: Loop, args: Sequence[Any], flags: Flags) -> list[Any]:
    """Flags ride along with the state. Those of a `while_loop`'s test come first."""

    def seen(plan: PureBody) -> Any:
        return np.zeros(0 if flags is None else len(_watched_in(plan)), bool)

    def trip(state: Any, rows: Any) -> tuple[Any, list[Any]]:
        own: Flags = None if flags is None else []
        after, results = _trip(step, loop, with_state(step, args, state[0]), rows, own)
        return (after, state[1] | joined(own)), results

    def test(state: Any, tested: Any) -> tuple[Any, Any, Any]:
        own: Flags = None if flags is None else []
        go = _test(step, loop, with_state(step, args, state[0]), own)
        return go.any(), state, tested | joined(own)

    state = [args[i] for i in moving(step)], seen(step.plans[-1])
    if loop.test:
        start = test(state, seen(step.plans[0]))
        _, state, tested = lax.while_loop(
            lambda now: now[0], lambda now: test(trip(now[1], ())[0], now[2]), start
        )
        results, found = [None] * len(step.outputs), [tested, state[1]]
    else:
        state, results = lax.scan(trip, state, loop.split(args)[3], loop.length, loop.reverse)
        found = [state[1]]
    if flags is not None:
        flags += found
    ends = dict(zip(moving(step).values(), state[0]))
    return [ends.get(j, stacked) for j, stacked in enumerate(results)]


def _test(step: PureNode, loop: Loop, args: Sequence[Any], flags: Flags = None) -> Any:
    """Whether a `while_loop` goes on. Under `vmap` there is an answer for each example."""
    test_consts, _, carry, _ = loop.split(args)
    return jnp.asarray(_run_plan(step.plans[0], [*test_consts, *carry], flags)[0])


def _trip(
    step: PureNode,
    loop: Loop,
    args: Sequence[Any],
    rows: Sequence[Any],
    flags: Flags,
    *more: Tensor,
) -> tuple[list[Any], list[Any]]:
    """The state after one trip, and the body's results, with None for those in the state."""
    _, consts, carry, _ = loop.split(args)
    results = _run_plan(step.plans[-1], [*consts, *carry, *rows], flags, *more)
    if loop.test and loop.test.results[0].shape:  # An example that has finished keeps its carry.
        go = _test(step, loop, args)
        for j, (new, old) in enumerate(zip(results, carry)):
            if old is not None:
                mask = lax.broadcast_in_dim(go, jnp.shape(new), range(go.ndim))
                results[j] = lax.select(mask, new, old)
    ends = moving(step)
    state = [None if args[i] is None else results[j] for i, j in ends.items()]
    return state, [None if j in ends.values() else x for j, x in enumerate(results)]


def rows_at(loop: Loop, scanned: Sequence[Any], trip: Any) -> list[Any]:
    row = loop.length - 1 - trip if loop.reverse else trip
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row, keepdims=False), list(scanned))


def advance(step: PureNode, loop: Loop, args: Sequence[Any], start: Any, stop: Any) -> Any:
    """The trip that is reached and the state there, when `args` hold the state at `start`."""
    args = _steady(step, args)

    def go_on(now: Any) -> Any:
        wants = _test(step, loop, with_state(step, args, now[1])).any() if loop.test else True
        return (now[0] < stop) & wants

    def trip(now: Any) -> Any:
        rows = rows_at(loop, loop.split(args)[3], now[0])
        return now[0] + 1, _trip(step, loop, with_state(step, args, now[1]), rows, None)[0]

    with _settings_of(step.node):
        return lax.while_loop(go_on, trip, (start, [args[i] for i in moving(step)]))


def collect(step: PureNode, loop: Loop, tensor: Tensor, count: int, args: Sequence[Any]) -> Any:
    """A tensor of a loop's body in each of its first `count` trips, stacked."""
    args = _steady(step, args)

    def trip(state: Any, number: Any) -> tuple[Any, Any]:
        rows = rows_at(loop, loop.split(args)[3], number)
        after, results = _trip(step, loop, with_state(step, args, state), rows, None, tensor)
        return after, results[-1]

    with _settings_of(step.node):
        return lax.scan(trip, [args[i] for i in moving(step)], jnp.arange(count))[1]
