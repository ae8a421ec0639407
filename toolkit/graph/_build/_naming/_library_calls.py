"""Making one node of a library's function that JAX has not wrapped, such as `jax.nn.softmax`.

This comes after the phases and the cotangents, which are found among the single operations. The
node is like the one that JAX gives a jitted function: its result, and then its residuals.
"""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Container, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from ...._compat.frames import Role
from ...._source import CallStack, CodeFrame, Frame
from ..._ir import (
    CONSTANT,
    IDENTITY,
    PARAMETER,
    Body,
    Call,
    Loop,
    Node,
    Tensor,
    new_node,
    set_fields,
)
from ._calls import CallRecord, CallTree, Event


class LibraryCall(NamedTuple):
    function: str
    nodes: Sequence[Node]
    result: Tensor
    stack: tuple[Frame, ...]
    inner: Sequence[LibraryCall]  # The public functions that it calls in turn.


def find_library_calls(tree: CallTree) -> Iterator[LibraryCall]:
    """The calls from a model's code to a function that computes one array in several operations."""
    pending = [tree.root]
    while pending:
        call = pending.pop()
        if call.end - call.start > 1:
            if found := _as_library_call(call, tree):
                yield found
            else:
                pending += [inner for run in call.runs for inner in run.calls]


def _as_library_call(call: CallRecord, tree: CallTree) -> LibraryCall | None:
    frame, stack = call.frame, tree.events[call.start].origin.stack
    if not frame or not (frame.is_users or frame.is_framework) or len(call.results) > 1:
        return None
    if any(run.frame.is_users or run.frame.is_framework for run in call.runs):
        return None
    if not (depths := list(_function_depths(stack, call.depth))):
        return None
    if len(set(tree.scope_of[call.start : call.end])) > 1:
        return None
    if not all(_is_plain(event, call.depth) for event in tree.events[call.start : call.end]):
        return None
    spelled = frame.expressions.calls.get(frame.offset)  # It tells a function from its decorators.
    named = (d for d in depths if spelled and stack.frames[d].library_function == spelled.function)
    return _function_at(next(named, depths[0]), call.start, call.end, tree)


def _function_depths(stack: CallStack, caller: int) -> Iterator[int]:
    """The frames of a library's functions beneath a caller, down to one of `jnp` or `lax`."""
    for depth in range(caller + 1, len(stack.before_bind)):
        if stack.frames[depth].library_function:
            yield depth
        elif stack.frames[depth].is_operation and not stack.frames[depth - 1].library_function:
            return


def _is_plain(event: Event, caller: int) -> bool:
    """Whether nothing would be lost by keeping an operation out of sight."""
    origin, node, outputs, backward = event
    stack = origin.stack
    around = *stack.user_depths[-1:], *stack.differentiations, *stack.depths(Role.TREE_MAP)
    if backward or origin.hoisted or not outputs or any(caller < d < stack.tail for d in around):
        return False
    return not (
        node.effectful
        or node.stored
        or node.from_rule
        or node.op == IDENTITY
        or isinstance(node.inner, Loop)
    )


def _function_at(depth: int, start: int, end: int, tree: CallTree) -> LibraryCall | None:
    """The run of the function at `depth` that made these events, if it gave one array."""
    events = tree.events[start:end]
    results = [t for event in events for t in event.outputs if tree.last_read.get(t, -1) >= end]
    if len(events) < 2 or len(results) > 1:
        return None

    def callee(index: int) -> tuple[tuple[CodeFrame, ...], CodeType | None]:
        stack = tree.events[index].origin.stack
        depths = _function_depths(stack, depth)
        inner = next((d for d in depths if not stack.frames[d].code.co_name.startswith("_")), None)
        return (stack.frames[:inner], stack.frames[inner].code) if inner else ((), None)

    inner = []
    for (callers, code), group in itertools.groupby(range(start, end), callee):
        indices = list(group)
        if code and len(indices) < len(events):
            inner.append(_function_at(len(callers), indices[0], indices[-1] + 1, tree))
    stack = events[0].origin.stack
    return LibraryCall(
        stack.frames[depth].library_function,
        [event.node for event in events],
        results[0] if results else events[-1].outputs[0],
        stack.shown[: bisect.bisect_left(stack.shown_depths, depth)],
        list(filter(None, inner)),
    )


def wrap_calls(body: Body, calls: Sequence[LibraryCall], named: Container[Node]) -> list[Node]:
    """Give a body a node for each of these calls, and return those. `named` nodes stay in view.

    The body must not yet be part of a `Graph`.
    """
    made = wrap_calls(body, inner, named) if (inner := [i for c in calls for i in c.inner]) else []
    position = {node: i for i, node in enumerate(body.nodes)}
    readers = collections.defaultdict[Tensor, list[Node | None]](list)
    for node in body.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    for tensor in body.results:
        readers[tensor].append(None)
    nodes, done = list[Node](), 0
    kept = (
        list(dict.fromkeys(filter(None, (_within(n, position) for n in c.nodes)))) for c in calls
    )
    pairs = [(own, call) for own, call in zip(kept, calls) if call.result.node in own]
    for own, call in sorted(pairs, key=lambda pair: position[pair[0][0]]):
        start, end, members = position[own[0]], position[own[-1]] + 1, set(own)
        read = dict.fromkeys(t for node in own for t in node.inputs if t.node not in members)
        numbers = [t.node for t in read if _is_number(t) and members.issuperset(readers[t])]
        operands = [tensor for tensor in read if tensor.node not in numbers]
        others = [node for node in body.nodes[start:end] if node not in members]
        reads_residual = any(t.node in others and t.node.op != CONSTANT for t in operands)
        if (
            reads_residual
            or start < done
            or any(n in named for n in own if n is not call.result.node)
        ):
            continue
        shared = (t for node in own for t in node.outputs if not members.issuperset(readers[t]))
        node = _wrapped(call, [*numbers, *own], operands, [call.result, *shared])
        constants = [n for n in others if n.op == CONSTANT]
        nodes += [*body.nodes[done:start], *constants, node]
        nodes += [n for n in others if n.op != CONSTANT]
        made.append(node)
        done = end
    wrappers = set(made)
    set_fields(
        body, nodes=tuple(n for n in (*nodes, *body.nodes[done:]) if n.parent not in wrappers)
    )
    return made


def _within(node: Node | None, nodes: Container[Node]) -> Node | None:
    """The one of `nodes` that is this node, or that holds it by now."""
    while node and node not in nodes:
        node = node.parent
    return node


def _is_number(tensor: Tensor) -> bool:
    return tensor.node.op == CONSTANT and not tensor.shape and not tensor.node.repeats


def _wrapped(
    call: LibraryCall, nodes: Sequence[Node], operands: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Node:
    """The new node takes over the tensors that others read, so nothing outside it has to change."""
    last, outputs = call.result.node, list(dict.fromkeys(outputs))
    fields: dict[str, object] = {
        "stack": call.stack,
        "device": last.device,
        "pending": last.pending,
    }
    fields["transforms"] = last.transforms
    parameters = [new_node(PARAMETER, (), [tensor.aval], **fields) for tensor in operands]
    inside = {tensor: node.outputs[0] for tensor, node in zip(operands, parameters)}
    for t in outputs:
        inside[t] = Tensor(t.node, t.slot, t.aval, t.phase, t.loss, t.cotangent)
    for node in nodes:
        inputs, results = (
            tuple(inside.get(t, t) for t in ts) for ts in (node.inputs, node.outputs)
        )
        set_fields(node, inputs=inputs, outputs=results)
    body = Body(tuple(parameters), (*parameters, *nodes), tuple(inside[t] for t in outputs))
    outer = last.parent
    node = new_node(call.function, operands, (), inner=Call(body, True), parent=outer, **fields)
    for slot, tensor in enumerate(outputs):
        set_fields(tensor, node=node, slot=slot)
        if slot:
            set_fields(tensor, phase="backward", loss=None, cotangent=None)
    set_fields(node, outputs=tuple(outputs))
    return node
