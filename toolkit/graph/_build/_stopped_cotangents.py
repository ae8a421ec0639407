"""Finding where a custom rule that left no code stopped a cotangent.

A `custom_vjp` that returns its operand, and whose backward function returns `None`, adds nothing to
a differentiated jaxpr. It shows in its neighbours: the operation after it computes a cotangent that
nothing reads, and the operation before it is never transposed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from ..._source import CallStack
from .._ir import PARAMETER, Branch, Loop, Tensor, is_float, set_fields
from .._op_traits import Trait, ops_with
from .._walk import operands_of
from ._cotangent_flow import CotangentFlow
from ._op_groups import OpGroup, body_results

# Transposing one of these may take no code.
_PASSES_THROUGH = ops_with(Trait.ADDS | Trait.COPIES | Trait.CASTS) | {"pvary"}
_ZERO_DERIVATIVE = ops_with(Trait.FLAT)


@dataclasses.dataclass
class Searched:
    """What earlier backward passes have seen, so that a loop's steps are not searched again."""

    tensors: set[Tensor] = dataclasses.field(default_factory=set)
    lines: set[CallStack] = dataclasses.field(default_factory=set)  # Where a cotangent stopped.


def mark_stopped(
    flow: CotangentFlow, loss: Tensor | None, groups: Sequence[OpGroup], searched: Searched
) -> None:
    """Set `from_rule` on those neighbours. `groups` are those of one backward pass."""
    groups = [group for group in groups if not group.incidental]
    stopped = {group.match for group in groups if group.match and _is_unread(group, flow)}
    ends = [t for group in groups if group.match for t in flow.operands(group.match)]
    reached = {
        flow.group_of.get(tensor.node)
        for tensor in _differentiable_ancestors([*ends, loss] if loss else ends, searched.tensors)
    }
    stopped |= {group for group in reached - flow.transposed if group and _needs_transpose(group)}
    # Where one line ran several times, the guess of which run it was may be wrong.
    lines = searched.lines
    lines.update(group.origin.op_stack for group in stopped)
    stopped |= {g.match for g in groups if g.match and not g.sure and g.origin.op_stack in lines}
    for group in stopped:
        for node in group.primal:
            set_fields(node, from_rule=True)


def _is_unread(group: OpGroup, flow: CotangentFlow) -> bool:
    # Rules, loops and branches also compute cotangents that nobody asked for.
    nodes = (n for n in group.nodes if not isinstance(n.inner, Loop | Branch))
    made = (tensor for node in nodes for tensor in node.outputs if is_float(tensor))
    return not group.origin.custom and not all(map(flow.is_used, made))


def _needs_transpose(group: OpGroup) -> bool:
    origin = group.origin
    once = group.forward and origin.transforms.count("jvp") == 1 and not origin.stack.forward_mode
    computes = any(node.op not in _PASSES_THROUGH | _ZERO_DERIVATIVE for node in group.primal)
    has_residuals = group.primal != group.nodes
    has_tangent = origin.stack.has_tangent or has_residuals
    return once and computes and has_tangent and not (origin.custom or origin.library)


def _differentiable_ancestors(ends: Sequence[Tensor], seen: set[Tensor]) -> Iterator[Tensor]:
    """The tensors from which a derivative could reach the ends, at any depth, if not `seen`."""
    seen.update(pending := [t for t in ends if is_float(t) and t not in seen])
    while pending:
        yield (tensor := pending.pop())
        fresh = [t for t in _sources(tensor) if is_float(t) and t not in seen]
        seen.update(fresh)
        pending += fresh


def _sources(tensor: Tensor) -> Sequence[Tensor]:
    node, holder = tensor.node, tensor.node.parent
    is_custom = node.primitive and node.primitive.name.startswith("custom_")
    if node.op in _ZERO_DERIVATIVE or node.has_custom_rule or is_custom:
        return ()
    if node.inner:
        return body_results(tensor)
    if node.op != PARAMETER or holder is None:
        return operands_of(tensor)
    body = next(body for body in holder.bodies if node in body.parameters)
    index, loop = body.parameters.index(node), holder.inner
    operand = holder.operands_for(body)[index]
    if isinstance(loop, Loop) and body is loop.body and 0 <= index - loop.consts < loop.carries:
        return operand, body.results[index - loop.consts]
    return (operand,)
